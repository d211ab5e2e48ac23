"""Finding a candidate's rows among those that the source can give, so that the two can be compared row by row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport.core.arrays import correlation, distance, finite, peak
from onnxport.core.running import Rankings, RowPool, Sample
from onnxport.precision import Precision
from onnxport.processing import Array, Key, Tensors
from onnxport.verification.comparator import Comparator
from onnxport.verification.criteria import Tolerances
from onnxport.verification.ranked.pool import match_rows, outputs_of, table_of
from onnxport.verification.rounding import RoundingTolerance

_SHOWN_SCORES = 5
"""As a multiple of the limit. A single value may be off by ten, and two scores can move towards each other."""
_LOW_SCORES, _WIDEST = 50, 0.5
"""A score far below the best may be off by many limits of its own size. In fp16, YOLO26 moves some by a half."""

ScoreColumns = dict[int, int]
"""For each column that the rows are sorted by, 1 if it rises and -1 if it falls."""
_ENOUGH_MEETINGS = 16
"""Two rows have a fixed order if they came in it this often, and never in the other."""
_MISPLACED_UNDER_A_THRESHOLD = 0.1
_MIN_CORRELATION = 0.5
_SORTED_BY_CHANCE = 7
_ALMOST_SORTED = 0.9
_ONE_STEP = 2.0**-7
_ELEMENT_LIMITS = 10
_SIGMOID_STEPS = 2.0**-21


@dataclass(frozen=True)
class Alignment:
    """The result of finding a candidate's rows among the source's."""

    expected: Tensors = field(default_factory=dict)
    """The source's outputs, with its ties decided as the candidate decided them. Empty with a `problem`."""
    problem: str | None = None
    """A difference that no tie explains."""
    is_partial: bool = False
    """Whether rows were taken on trust, because too many tie to look for them."""


@dataclass(frozen=True)
class _Match:
    pool: RowPool
    alignment: Alignment
    limit: float


def compare_ranked(
    rankings: Rankings | None,
    comparators: Mapping[Key, Comparator],
    index: int,
    sample: Sample,
    expected: Mapping[Key, Array],
    actual: Tensors,
    rounding_tolerance: RoundingTolerance | None,
) -> dict[Key, str | None]:
    """Compare the ranked outputs of sample number `index` as sets, where they do not agree as they are.

    Return the problem of each output that was compared here. The caller compares the others.
    """
    problems: dict[Key, str | None] = {}
    if rankings is None:
        return problems
    for group, names in enumerate(rankings.groups):
        own: dict[Key, Comparator] = {name: comparators[name] for name in names if name in comparators}
        # Under a threshold, rows that changed places lower the agreement long before they pass a limit.
        differing = [
            n
            for n, comparator in own.items()
            if comparator.has_threshold or not comparator.agrees(expected[n], actual.get(n))
        ]
        if not differing or (match := _match(rankings, sample, group, own, expected, actual)) is None:
            continue
        alignment = match.alignment
        rest = _without_ties(rounding_tolerance, match) if rounding_tolerance else None
        for name, comparator in own.items():
            if alignment.problem and name in differing:
                problems[name] = comparator.reject(index, sample.name, actual.get(name), alignment.problem)
            elif name in alignment.expected:
                comparator.note_rows(sample, is_partial=alignment.is_partial)
                problems[name] = comparator.compare(
                    index, sample.name, actual.get(name), rest, alignment.expected[name]
                )
    return problems


def noise_levels(limit: float, *, has_threshold: bool) -> list[float]:
    """Return how far scores are moved, as a share of their size, from the first try to the last.

    Only the first is for scores that no output shows, since nothing but the order then tells of their error.
    """
    if has_threshold:
        return [Tolerances(Precision.FP16).limits.relative_l2, limit]
    return [limit, _SHOWN_SCORES * limit, min(_LOW_SCORES * limit, max(_SHOWN_SCORES * limit, _WIDEST))]


def _match(
    rankings: Rankings,
    sample: Sample,
    group: int,
    comparators: dict[Key, Comparator],
    expected: Mapping[Key, Array],
    actual: Tensors,
) -> _Match | None:
    """Align the rows with the first pool that explains them, or else with the fullest that says what ties."""
    limit = max(comparator.limits.relative_l2 for comparator in comparators.values())
    match = None
    has_threshold = any(comparator.has_threshold for comparator in comparators.values())
    tries = noise_levels(limit, has_threshold=has_threshold)
    pools = rankings.pools(sample, group, tries[0])
    if (first := next(pools, None)) is None:
        return None
    scores = score_columns(first, expected)

    def attempts() -> Iterator[tuple[RowPool, bool]]:
        """Each pool, and whether it only supplies rows."""
        if not (has_threshold and scores):
            yield first, False
        later_pools = rankings.pools(sample, group, tries[1]) if scores else pools
        for pool in later_pools:
            yield pool, False
        # Scores that only tie at the cut-off must not explain another number of rows.
        if (
            scores
            and not has_threshold
            and all(np.shape(actual.get(n, ())) == expected[n].shape for n in first.layouts)
        ):
            for pool in rankings.pools(sample, group, tries[2]):
                if pool.is_complete:
                    yield pool, True

    for pool, by_scores in attempts():
        if pool.layouts != first.layouts and scores:
            continue
        alignment = align(pool, expected, actual, scores, limit, has_threshold=has_threshold, by_scores=by_scores)
        if alignment is None:
            continue
        wanted = alignment.expected
        if wanted and all(comparators[n].agrees(wanted[n], actual.get(n)) for n in wanted.keys() & comparators.keys()):
            return _Match(pool, alignment, limit)
        if not by_scores:
            match = _Match(pool, alignment, limit)
        if any(comparator.has_failed for comparator in comparators.values()):
            break
    return match


def _without_ties(rounding_tolerance: RoundingTolerance, match: _Match) -> RoundingTolerance:
    """Return the rounding tolerance for rows that are aligned, and so have had their ties allowed for.

    Rows that change places must not count as an effect of rounding the weights either.
    """

    def half_weights() -> list[Tensors]:
        if not (pair := rounding_tolerance.half_weights()):
            return []
        alignment = align(match.pool, pair[0], pair[1], {}, match.limit, has_threshold=False)
        return [alignment.expected, pair[1]] if alignment and alignment.expected else []

    return replace(rounding_tolerance, at_ties=list, half_weights=half_weights)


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
    """Find each of the candidate's rows in `pool`, and put the source's rows into the same order.

    `scores` are the columns that the rows are sorted by, and `limit` the relative error that rounding may cause. Return
    None where the outputs do not have the form of the pool's rows.

    Under a threshold a few rows may be lost or misplaced. A lost one then counts as the error of the row in its place.
    With `by_scores`, the pool is too wide to say what ties. It supplies the rows, and their scores say that.
    """
    source_rows, candidate_rows = table_of(expected, pool.layouts), table_of(actual, pool.layouts)
    if (
        source_rows is None
        or candidate_rows is None
        or not source_rows.shape[1] == candidate_rows.shape[1] == pool.rows.shape[1]
    ):
        return None
    name, (lead, axis) = next(iter(pool.layouts.items()))
    if actual[name].shape[:lead] != expected[name].shape[:lead]:
        return None
    source_places, source_distances = match_rows(source_rows, pool.rows, pool.identities, is_rough=has_threshold)
    if np.isinf(source_distances).any():
        return None
    # The reference may be a framework. Its graph speaks for it only if both have the same rows.
    reach = _ELEMENT_LIMITS * limit * np.abs(finite(pool.rows)).max(0, initial=0) + _SIGMOID_STEPS
    if not has_threshold and pool.is_complete and (distance(source_rows, pool.rows[source_places]) > reach).any():
        return None
    places, distances = match_rows(candidate_rows, pool.rows, pool.identities, is_rough=has_threshold)
    if problem := _wrong_count(pool, len(candidate_rows), distances) or _unsorted(candidate_rows, scores, limit):
        return Alignment(problem=problem)
    identities, source_identities = pool.identities[places], pool.identities[source_places]
    if by_scores and (problem := _beyond_the_scores(pool, places, source_places, scores, limit)):
        return Alignment(problem=problem)
    certain = _certain(pool)
    lost = np.flatnonzero(np.isin(source_identities, certain) & ~np.isin(source_identities, identities))
    is_known = np.isin(identities, certain) | pool.is_complete
    if len(lost) and not has_threshold:
        return Alignment(problem=f"row {lost[0]} of the source is missing, and no other row has the same score")
    positions = np.flatnonzero(is_known)
    misplaced, compared = _misplaced(pool, identities[positions])
    if len(misplaced) > (_MISPLACED_UNDER_A_THRESHOLD * compared if has_threshold else 0):
        return Alignment(problem=_wrong_order(*positions[list(misplaced[0])]))

    table = pool.rows[places]
    _, shared, source_shared = np.intersect1d(identities, source_identities, return_indices=True)
    # A threshold lets each score move far. Rows that all have each other's scores are still no noise.
    if has_threshold and scores and correlation(source_shared, shared) < _MIN_CORRELATION:
        return Alignment(problem="the order of the rows has little to do with the source's")
    is_same_variant = (places[shared] == source_places[source_shared]) | has_threshold
    table[shared[is_same_variant]] = source_rows[source_shared[is_same_variant]]
    newcomers = np.flatnonzero(~np.isin(identities, source_identities))
    if len(lost) > len(newcomers) + _MISPLACED_UNDER_A_THRESHOLD * len(source_rows):
        return Alignment(problem=f"{len(lost)} of the source's {len(source_rows)} rows are missing")
    substitutes = newcomers[np.argsort(-distances[newcomers])][: len(lost)]
    table[substitutes] = source_rows[lost[: len(substitutes)]]
    if not pool.is_complete:
        tied = pool.rows[~np.isin(pool.identities, certain)]
        spread = np.ptp(tied, axis=0)  # The pool holds only some of them.
        table[~is_known] = np.clip(candidate_rows[~is_known], tied.min(0) - spread, tied.max(0) + spread)
    aligned = outputs_of(table, pool.layouts, expected, actual[name].shape[axis])
    # A count of rows must fit the rows that came with it.
    differences = [len(np.setxor1d(order[order >= 0], identities)) for order in pool.orders] if pool.others else []
    for other, values in pool.others.items():
        nearest = values[np.equal(differences, min(differences))]
        aligned[other] = np.asarray(next((v for v in nearest if np.array_equal(v, actual.get(other, ()))), nearest[0]))
    return Alignment(aligned, is_partial=not pool.is_complete)


def score_columns(pool: RowPool, expected: Mapping[Key, Array]) -> ScoreColumns:
    """Return the columns by which the source sorts each list."""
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
    """Return a problem if the candidate's rows are not sorted by its own scores, however far off those are."""
    for column, way in scores.items():
        values = way * finite(table[:, column])
        reach = min(limit, _ONE_STEP) * np.abs(values[1:]) + _SIGMOID_STEPS
        is_wrong = (np.diff(values) < -reach) & (np.diff(table[:, 0]) == 0)
        if is_wrong.any():
            return _wrong_order(int(is_wrong.argmax()), int(is_wrong.argmax()) + 1)
    return None


def _beyond_the_scores(
    pool: RowPool, places: Array, source_places: Array, scores: ScoreColumns, limit: float
) -> str | None:
    """Return a problem if rows moved or changed although their scores do not tie.

    Scores tie if the limits on values cannot tell them apart. Beside a high score, all very low ones do. The two arrays
    hold the positions in the pool of the candidate's rows and of the source's.
    """
    column, way = next(iter(scores.items()))
    ranks = -way * finite(pool.rows[:, column])
    lists = pool.rows[:, 0]
    for number in np.unique(lists[source_places]):
        source_rows, candidate_rows = source_places[lists[source_places] == number], places[lists[places] == number]
        reach = 2 * limit * peak(ranks[source_rows]) + _ELEMENT_LIMITS * limit * np.abs(ranks)
        is_late = ranks[candidate_rows] - np.minimum.accumulate(ranks[candidate_rows]) > reach[candidate_rows]
        if is_late.any():
            late = int(is_late.argmax())
            return _wrong_order(int(ranks[candidate_rows[:late]].argmin()), late)
        changed = np.setxor1d(source_rows, candidate_rows)
        if (np.abs(ranks[changed] - ranks[source_rows].min()) > reach[changed]).any():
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
    """Return the identities of the rows that every run gave."""
    return np.flatnonzero(np.bincount(pool.orders[pool.orders >= 0]) == len(pool.orders))


def _misplaced(pool: RowPool, identities: Array) -> tuple[list[tuple[int, int]], int]:
    """Return the pairs of positions that the source always orders the other way, and how many have a fixed order."""
    column_of = np.full(len(pool.rows) + 1, len(identities))  # Other rows and the padding share a last column.
    column_of[identities] = np.arange(len(identities))
    places = np.full((len(pool.orders), len(identities) + 1), np.nan)
    np.put_along_axis(places, column_of[pool.orders], np.arange(pool.orders.shape[1]), 1)
    places = places[:, :-1]
    pairs = []
    compared = 0
    step = 1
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
