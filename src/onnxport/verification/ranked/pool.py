"""Outputs as one table of rows, collecting the rows of many runs in a pool, and storing a pool in a bundle."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxport.core.arrays import finite
from onnxport.core.running import RowLayout, RowPool, Sample
from onnxport.processing import Array, Key, Tensors

_EQUAL = 1e-3
"""Relative differences far below this one are all alike in matching rows."""
_SAME_ROW = 0.02
"""Where layers follow the ranking, a row within this distance of a known one is a variant of it."""

_OTHER = "other"


def table_of(outputs: Mapping[Key, Array], layouts: Mapping[Key, RowLayout]) -> Array | None:
    """Put the outputs side by side, like `RowPool.rows`. Return None if they do not have the same rows."""
    if any(name not in outputs or outputs[name].ndim <= axis for name, (_, axis) in layouts.items()):
        return None
    sizes = {_size(outputs[name], layout) for name, layout in layouts.items()}
    if len(sizes) > 1 or any(outputs[name].dtype.kind not in "fiub" for name in layouts):
        return None
    lists, length = sizes.pop()
    parts = [_rows(outputs[name], layout) for name, layout in layouts.items()]
    return np.column_stack([np.repeat(np.arange(lists), length), *parts]).astype(np.float64)


def outputs_of(table: Array, layouts: Mapping[Key, RowLayout], like: Mapping[Key, Array], length: int) -> Tensors:
    """Undo `table_of`, for lists of `length` rows. Types and other sizes are those in `like`."""
    outputs = {}
    start = 1
    for name, (lead, axis) in layouts.items():
        shape = np.moveaxis(like[name], axis, lead).shape
        end = start + math.prod(shape[lead + 1 :])
        values = table[:, start:end].reshape(*shape[:lead], length, *shape[lead + 1 :])
        outputs[name] = np.moveaxis(values, lead, axis).astype(like[name].dtype)
        start = end
    return outputs


def _size(output: Array, layout: RowLayout) -> tuple[int, int]:
    return math.prod(output.shape[: layout[0]]), output.shape[layout[1]]


def _rows(output: Array, layout: RowLayout) -> Array:
    moved = np.moveaxis(output, layout[1], layout[0])
    return moved.reshape(math.prod(_size(output, layout)), math.prod(moved.shape[layout[0] + 1 :]))


def find_layouts(runs: Sequence[Tensors], top_ks: set[tuple[int, int]], batch: int) -> dict[Key, RowLayout]:
    """Find where the rows lie in each output of these runs.

    `top_ks` holds the number of lists and the k of each TopK that leads to the outputs.
    """
    counts = {1, batch, *(lists for lists, _ in top_ks)}

    def possible(name: Key) -> list[RowLayout]:
        shapes = [run[name].shape for run in runs]
        if runs[0][name].dtype.kind not in "fiub" or len({len(shape) for shape in shapes}) > 1:
            return []
        return [
            (lead, axis)
            for axis in range(len(shapes[0]))
            for lead in range(axis + 1)
            if math.prod(shapes[0][:lead]) in counts
            and len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1
        ]

    def cost(name: Key, layout: RowLayout) -> tuple[int, int]:
        """Return a rank that is lowest for the right axis, along which the runs repeat each other's rows."""
        tables = [table for run in runs if (table := table_of(run, {name: layout})) is not None]
        distinct = {key for table in tables for key in _keys(table)}
        return len(distinct) * (tables[0].shape[1] - 1), -len(tables[0])

    def sizes(name: Key, layout: RowLayout) -> list[tuple[int, int]]:
        return [_size(run[name], layout) for run in runs]

    main = max(runs[0], key=lambda name: max(run[name].size for run in runs))
    choices = [each for each in possible(main) if sizes(main, each)[0] in top_ks] or possible(main)
    if not choices:
        return {}
    wanted = sizes(main, min(choices, key=lambda each: cost(main, each)))
    layouts = {}
    for name in runs[0]:
        if fitting := [each for each in possible(name) if sizes(name, each) == wanted]:
            layouts[name] = min(fitting, key=lambda each: cost(name, each))
    return layouts


def _keys(table: Array) -> list[tuple[bytes, int]]:
    """Return a key for each row. Equal rows, such as padding, are told apart by their turn."""
    seen = Counter[bytes]()
    keys = []
    for row in table:
        key = row.tobytes()
        seen[key] += 1
        keys.append((key, seen[key]))
    return keys


def match_rows(rows: Array, known: Array, identities: Array, *, is_rough: bool = False) -> tuple[Array, Array]:
    """Return for each row the position of the nearest of `known`, and its distance. No identity is taken twice.

    The distance is the geometric mean of the values' relative differences, so that a score that is far off does not
    outweigh a box that fits. It is infinite where nothing is left to take. Where `is_rough`, as in int8, no value fits
    closely, and it is the root mean square of the differences, each over its column's largest value.
    """
    new_rows, known_rows = (np.nan_to_num(each, nan=-3e30, posinf=1e30, neginf=-1e30) for each in (rows, known))
    # The median, as most scores are far below the best ones and must still tell their rows apart.
    usual = np.array([np.median(column[column > 0]) if column.any() else 1 for column in np.abs(finite(known)).T])
    sizes = (
        np.abs(finite(known)).max(0, initial=0) + np.zeros_like(known_rows) if is_rough else np.abs(known_rows) + usual
    )
    # Class 57 is no nearer to 56 than class 3 is.
    sizes = np.where((known_rows == np.rint(known_rows)).all(0), 1, np.maximum(sizes, 1e-30))
    lists = np.argsort(known_rows[:, 0], kind="stable")
    list_starts = np.sort(known_rows[:, 0])
    # Columns first, which NumPy reduces several times faster.
    columns, sizes = np.ascontiguousarray(known_rows[lists, 1:].T), np.ascontiguousarray(sizes[lists, 1:].T)

    def distances(row: Array) -> tuple[Array, Array]:
        """The positions of the known rows of the same list, and how far each is."""
        own = slice(np.searchsorted(list_starts, row[0]), np.searchsorted(list_starts, row[0], "right"))
        apart = np.minimum(np.abs(columns[:, own] - row[1:, None]) / sizes[:, own], 1)
        return lists[own], np.sqrt((apart**2).mean(0)) if is_rough else np.exp(np.log(apart + _EQUAL).mean(0))

    places = np.zeros(len(rows), np.int64)
    found = np.full(len(rows), np.inf)
    is_taken = np.zeros(identities.max(initial=0) + 1, bool)
    for index in np.argsort([distances(row)[1].min(initial=np.inf) for row in new_rows], kind="stable"):
        positions, apart = distances(new_rows[index])
        apart[is_taken[identities[positions]]] = np.inf
        if np.isfinite(apart).any():
            places[index] = positions[apart.argmin()]
            found[index] = apart.min()
            is_taken[identities[places[index]]] = True
    return places, found


class PoolBuilder:
    """Collects runs into a `RowPool`. With `mixes_rows`, a row comes back with slightly other values in each."""

    def __init__(self, layouts: dict[Key, RowLayout], *, mixes_rows: bool) -> None:
        self._layouts, self._mixes_rows = layouts, mixes_rows
        self._known: dict[tuple[bytes, int], int] = {}
        self._rows: list[Array] = []
        self._identities: list[int] = []
        self._orders: list[list[int]] = []
        self._others: list[Tensors] = []
        self._width = 0
        self.counts: list[int] = []
        """How many different rows were known after each run."""

    def add(self, run: Tensors) -> None:
        if (table := table_of(run, self._layouts)) is None:
            return
        keys = _keys(table)
        self._width = table.shape[1]
        new = [index for index, key in enumerate(keys) if key not in self._known]
        variants = self._variants(table[new], {self._known[key] for key in keys if key in self._known})
        for index, identity in zip(new, variants, strict=True):
            self._known[keys[index]] = len(self._rows) if identity is None else identity
            self._identities.append(self._known[keys[index]])
            self._rows.append(table[index])
        self._orders.append([self._known[key] for key in keys])
        self._others.append({name: value for name, value in run.items() if name not in self._layouts})
        self.counts.append((self.counts[-1] if self.counts else 0) + variants.count(None))

    def _variants(self, rows: Array, taken: set[int]) -> list[int | None]:
        """Return for each row the identity of the known row that it is a variant of, or None."""
        free = np.array(sorted(set(self._identities) - taken) if self._mixes_rows else [], np.int64)
        if not len(free):
            return [None] * len(rows)
        places, distances = match_rows(rows, np.array([self._rows[index] for index in free]), free)
        return [int(free[at]) if apart < _SAME_ROW else None for at, apart in zip(places, distances, strict=True)]

    def pool(self, *, is_complete: bool) -> RowPool:
        orders = np.full((len(self._orders), max(map(len, self._orders))), -1, np.int32)
        for order, identities in zip(orders, self._orders, strict=True):
            order[: len(identities)] = identities
        stackable = [name for name in self._others[0] if len({run[name].shape for run in self._others}) == 1]
        others = {name: np.stack([run[name] for run in self._others]) for name in stackable}
        rows = np.array(self._rows).reshape(len(self._rows), self._width)
        return RowPool(self._layouts, rows, np.array(self._identities, np.int64), orders, others, is_complete)


def write_pool(path: Path, pool: RowPool) -> None:
    arrays = {
        "outputs": np.array(list(pool.layouts)),
        "layouts": np.array(list(pool.layouts.values())),
        "rows": pool.rows,
        "identities": pool.identities,
        "orders": pool.orders,
        "is_complete": np.array(pool.is_complete),
        "others": np.array(list(pool.others), str),
    } | {f"{_OTHER}{index}": value for index, value in enumerate(pool.others.values())}
    np.savez_compressed(path, allow_pickle=False, **arrays)


def read_pool(path: Path) -> RowPool:
    with np.load(path, allow_pickle=False) as file:
        layouts = dict(zip(file["outputs"].tolist(), map(tuple, file["layouts"].tolist()), strict=True))
        others = {name: file[f"{_OTHER}{index}"] for index, name in enumerate(file["others"].tolist())}
        return RowPool(layouts, file["rows"], file["identities"], file["orders"], others, bool(file["is_complete"]))


@dataclass(frozen=True)
class StoredRankings:
    """The pools of a bundle's stored samples, which have no source to run."""

    groups: list[list[str]]
    limits: Sequence[float]
    """The limits for which pools were stored."""
    files: Mapping[tuple[str, int, float], Path]
    """The file of each pool, by the sample's name, the group and the limit."""

    def pools(self, sample: Sample, group: int, limit: float) -> Iterator[RowPool]:
        """Yield the pool of the largest stored limit within `limit`."""
        within = max((each for each in self.limits if each <= limit), default=min(self.limits, default=0))
        if path := self.files.get((sample.name, group, within)):
            yield read_pool(path)
