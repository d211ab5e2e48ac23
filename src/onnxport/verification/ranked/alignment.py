"""Finding a candidate's rows among those that the source can give, so that the two can be compared row by row."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxport.core.arrays import correlation, distance, finite, peak
from onnxport.core.rows import RowPool
from onnxport.processing import Array, Key, Tensors
from onnxport.verification.ranked.pool import match_rows, outputs_of, table_of

ScoreColumns = dict[int, int]
"""For each column that the rows are sorted by, 1 if it rises and -1 if it falls."""
_ENOUGH_MEETINGS = 16
"""Two rows have a fixed order if they came in it this often, and never in the other."""
_MISPLACED_UNDER_A_BUDGET, _LEAST_CORRELATION = 0.1, 0.5
_SORTED_BY_CHANCE, _ALMOST_SORTED, _ONE_STEP = 7, 0.9, 2.0**-7
_ELEMENT_LIMITS, _SIGMOID_STEPS = 10, 2.0**-21


@dataclass(frozen=True)
class Alignment:
    expected: Tensors = field(default_factory=dict)
    """The source's outputs, with its ties decided as the candidate decided them. Empty with a `problem`."""
    problem: str | None = None
    """What no tie explains."""
    is_partial: bool = False
    """Whether rows were taken on trust, because too many tie to look for them."""


def align(
    pool: RowPool,
    expected: Mapping[Key, Array],
    actual: Mapping[Key, Array],
    scores: ScoreColumns,
    limit: float,
    *,
    has_threshold: bool,
    by_scores: bool = False,
) -> Alignment | None:
    """None where the outputs do not have the form of the pool's rows.

    Under a threshold a few rows may be lost or misplaced. A lost one then counts as the error of the row in its place.
    With `by_scores`, the pool is too wide to say what ties. It supplies the rows, and their scores say that.
    """
    theirs, ours = table_of(expected, pool.layouts), table_of(actual, pool.layouts)
    if theirs is None or ours is None or not theirs.shape[1] == ours.shape[1] == pool.rows.shape[1]:
        return None
    name, (lead, axis) = next(iter(pool.layouts.items()))
    if actual[name].shape[:lead] != expected[name].shape[:lead]:
        return None
    their_places, their_distances = match_rows(theirs, pool.rows, pool.identities, is_rough=has_threshold)
    if np.isinf(their_distances).any():
        return None
    # The reference may be a framework. Its graph speaks for it only if both have the same rows.
    reach = _ELEMENT_LIMITS * limit * np.abs(finite(pool.rows)).max(0, initial=0) + _SIGMOID_STEPS
    if not has_threshold and pool.is_complete and (distance(theirs, pool.rows[their_places]) > reach).any():
        return None
    places, distances = match_rows(ours, pool.rows, pool.identities, is_rough=has_threshold)
    if problem := _wrong_count(pool, len(ours), distances) or _unsorted(ours, scores, limit):
        return Alignment(problem=problem)
    identities, their_identities = pool.identities[places], pool.identities[their_places]
    if by_scores and (problem := _beyond_the_scores(pool, places, their_places, scores, limit)):
        return Alignment(problem=problem)
    certain = _certain(pool)
    lost = np.flatnonzero(np.isin(their_identities, certain) & ~np.isin(their_identities, identities))
    is_known = np.isin(identities, certain) | pool.is_complete
    if len(lost) and not has_threshold:
        return Alignment(problem=f"row {lost[0]} of the source is missing, and its score is not at a tie")
    positions = np.flatnonzero(is_known)
    misplaced, compared = _misplaced(pool, identities[positions])
    if len(misplaced) > (_MISPLACED_UNDER_A_BUDGET * compared if has_threshold else 0):
        return Alignment(problem=_wrong_order(*positions[list(misplaced[0])]))

    table = pool.rows[places]
    _, shared, their_shared = np.intersect1d(identities, their_identities, return_indices=True)
    # A threshold lets each score move far. Rows that all have each other's scores are still no noise.
    if has_threshold and scores and correlation(their_shared, shared) < _LEAST_CORRELATION:
        return Alignment(problem="the order of the rows has little to do with the source's")
    is_same_variant = (places[shared] == their_places[their_shared]) | has_threshold
    table[shared[is_same_variant]] = theirs[their_shared[is_same_variant]]
    newcomers = np.flatnonzero(~np.isin(identities, their_identities))
    if len(lost) > len(newcomers) + _MISPLACED_UNDER_A_BUDGET * len(theirs):
        return Alignment(problem=f"{len(lost)} of the source's {len(theirs)} rows are missing")
    stand_ins = newcomers[np.argsort(-distances[newcomers])][: len(lost)]
    table[stand_ins] = theirs[lost[: len(stand_ins)]]
    if not pool.is_complete:
        tied = pool.rows[~np.isin(pool.identities, certain)]
        spread = np.ptp(tied, axis=0)  # The pool holds only some of them.
        table[~is_known] = np.clip(ours[~is_known], tied.min(0) - spread, tied.max(0) + spread)
    aligned = outputs_of(table, pool.layouts, expected, actual[name].shape[axis])
    # A count of rows must fit the rows that came with it.
    differences = [len(np.setxor1d(order[order >= 0], identities)) for order in pool.orders] if pool.others else []
    for other, values in pool.others.items():
        nearest = values[np.equal(differences, min(differences))]
        aligned[other] = np.asarray(next((v for v in nearest if np.array_equal(v, actual.get(other, ()))), nearest[0]))
    return Alignment(aligned, is_partial=not pool.is_complete)


def score_columns(pool: RowPool, expected: Mapping[Key, Array]) -> ScoreColumns:
    """The columns by which the source sorts each list."""
    if (table := table_of(expected, pool.layouts)) is None or table.shape[1] != pool.rows.shape[1]:
        return {}
    steps = np.sign(np.diff(finite(table), axis=0))[np.diff(table[:, 0]) == 0]
    is_telling = np.count_nonzero(steps, axis=0) >= max(_SORTED_BY_CHANCE, len(steps) // 2)
    found = {int(at): way for way in (1, -1) for at in np.flatnonzero(is_telling & (way * steps >= 0).all(0))}
    # Equal scores come in the order of their places, so an index can be sorted too. Noise shuffles that one.
    in_both = (pool.orders[0] >= 0) & (pool.orders[-1] >= 0)
    exact, noisy = (finite(pool.rows[order[in_both]]) for order in pool.orders[[0, -1]])
    return {at: way for at, way in found.items() if correlation(exact[:, at], noisy[:, at]) > _ALMOST_SORTED}


def _unsorted(table: Array, scores: ScoreColumns, limit: float) -> str | None:
    """However far the candidate's scores are from the source's, its rows must be sorted by them."""
    for column, way in scores.items():
        values = way * finite(table[:, column])
        reach = min(limit, _ONE_STEP) * np.abs(values[1:]) + _SIGMOID_STEPS
        if (is_wrong := (np.diff(values) < -reach) & (np.diff(table[:, 0]) == 0)).any():
            return _wrong_order(int(is_wrong.argmax()), int(is_wrong.argmax()) + 1)
    return None


def _beyond_the_scores(
    pool: RowPool, places: Array, their_places: Array, scores: ScoreColumns, limit: float
) -> str | None:
    """Scores tie if the limits on values cannot tell them apart. Beside a high score, all very low ones do."""
    column, way = next(iter(scores.items()))
    ranks, lists = -way * finite(pool.rows[:, column]), pool.rows[:, 0]
    for number in np.unique(lists[their_places]):
        theirs, ours = their_places[lists[their_places] == number], places[lists[places] == number]
        reach = 2 * limit * peak(ranks[theirs]) + _ELEMENT_LIMITS * limit * np.abs(ranks)
        is_late = ranks[ours] - np.minimum.accumulate(ranks[ours]) > reach[ours]
        if is_late.any():
            late = int(is_late.argmax())
            return _wrong_order(int(ranks[ours[:late]].argmin()), late)
        changed = np.setxor1d(theirs, ours)
        if (np.abs(ranks[changed] - ranks[theirs].min()) > reach[changed]).any():
            return "a row is missing or is not the source's, and its score is not at the cut-off"
    return None


def _wrong_order(first: int, second: int) -> str:
    return f"rows {first} and {second} are in the wrong order, and their scores do not tie"


def _wrong_count(pool: RowPool, count: int, distances: Array) -> str | None:
    counts = (pool.orders >= 0).sum(1)
    # A runtime decides ties by position, which can keep more or fewer rows than chance does.
    slack = np.ptp(counts)
    if counts.min() - slack <= count <= counts.max() + slack and np.isfinite(distances).all():
        return None
    return f"the number of rows is {count} instead of {counts[0]}, and no tie explains that"


def _certain(pool: RowPool) -> Array:
    """The identities of the rows that every run gave."""
    return np.flatnonzero(np.bincount(pool.orders[pool.orders >= 0]) == len(pool.orders))


def _misplaced(pool: RowPool, identities: Array) -> tuple[list[tuple[int, int]], int]:
    """The pairs of positions that the source always orders the other way, and how many pairs have a fixed order."""
    column_of = np.full(len(pool.rows) + 1, len(identities))  # Other rows and the padding share a last column.
    column_of[identities] = np.arange(len(identities))
    places = np.full((len(pool.orders), len(identities) + 1), np.nan)
    np.put_along_axis(places, column_of[pool.orders], np.arange(pool.orders.shape[1]), 1)
    places, pairs, compared, step = places[:, :-1], [], 0, 1
    is_certain = np.isfinite(places).all(0)
    while step < len(identities):  # Far pairs too: a long run of near ties may not be reversed as a whole.
        gaps = places[:, step:] - places[:, :-step]
        meetings = np.isfinite(gaps).sum(0)
        # A row that is seldom let in was at the cut-off each time, so few meetings show only what lies far ahead of it.
        is_far = np.nan_to_num(-gaps, nan=np.inf).min(0) > len(identities) / 2
        is_fixed = (meetings >= _ENOUGH_MEETINGS) | (is_far & is_certain[step:] & (meetings > 0))
        pairs += [(int(at), int(at) + step) for at in np.flatnonzero(is_fixed & ~(gaps > 0).any(0))]
        compared += int(np.count_nonzero(is_fixed & ~((gaps > 0).any(0) & (gaps < 0).any(0))))
        step *= 2
    return pairs, compared
