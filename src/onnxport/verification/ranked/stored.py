"""The pools of a bundle's stored samples, which have no source to run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxport.core.rows import RowPool
from onnxport.core.running import Sample

_OTHER = "other"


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
    groups: list[list[str]]
    limits: Sequence[float]
    """Those for which pools were stored."""
    files: Mapping[tuple[str, int, float], Path]
    """By the sample's name, the group and the limit."""

    def pools(self, sample: Sample, group: int, limit: float) -> Iterator[RowPool]:
        """That of the largest stored limit within `limit`."""
        within = max((each for each in self.limits if each <= limit), default=min(self.limits, default=0))
        if path := self.files.get((sample.name, group, within)):
            yield read_pool(path)
