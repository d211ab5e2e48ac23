"""For one check: what the candidate's ranked outputs are held against."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxport.core.rows import RowPool
from onnxport.core.running import Rankings, Sample
from onnxport.precision import Precision
from onnxport.processing import Array, Key, Tensors
from onnxport.verification.comparator import Comparator
from onnxport.verification.ranked.alignment import Alignment, align, score_columns
from onnxport.verification.rounding import RoundingTolerance
from onnxport.verification.tolerances import Tolerances

_SHOWN_SCORES = 5
"""In limits. A single value may be off by ten, and two scores can move towards each other."""
_LOW_SCORES, _WIDEST = 50, 0.5
"""A score far below the best may be off by many limits of its own size. In fp16, YOLO26 moves some by a half."""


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

    Returns the problem of each output that was judged here. The caller judges the others.
    """
    problems: dict[Key, str | None] = {}
    if rankings is None:
        return problems
    for group, names in enumerate(rankings.groups):
        own: dict[Key, Comparator] = {name: comparators[name] for name in names if name in comparators}
        # Under a threshold, rows that changed places lower the agreement long before they pass a limit.
        differing = [
            n for n, judge in own.items() if judge.has_threshold or not judge.agrees(expected[n], actual.get(n))
        ]
        if not differing or (match := _match(rankings, sample, group, own, expected, actual)) is None:
            continue
        alignment, rest = match.alignment, rounding_tolerance and _without_ties(rounding_tolerance, match)
        for name, judge in own.items():
            if alignment.problem and name in differing:
                problems[name] = judge.reject(index, sample.name, actual.get(name), alignment.problem)
            elif name in alignment.expected:
                judge.note_rows(sample, is_partial=alignment.is_partial)
                problems[name] = judge.compare(index, sample.name, actual.get(name), rest, alignment.expected[name])
    return problems


def reaches(limit: float, *, has_threshold: bool) -> list[float]:
    """How far scores are moved, as a share of their size, from the first try to the last.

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
    """With the first pool that explains the candidate's rows, or else with the fullest that says what ties."""
    limit, match = max(judge.limits.relative_l2 for judge in comparators.values()), None
    has_threshold = any(judge.has_threshold for judge in comparators.values())
    tries = reaches(limit, has_threshold=has_threshold)
    pools = rankings.pools(sample, group, tries[0])
    if (first := next(pools, None)) is None:
        return None
    scores = score_columns(first, expected)

    def attempts() -> Iterator[tuple[RowPool, bool]]:
        """Each pool, and whether it only supplies rows."""
        if not (has_threshold and scores):
            yield first, False
        yield from ((pool, False) for pool in (rankings.pools(sample, group, tries[1]) if scores else pools))
        # Scores that only tie at the cut-off must not explain another number of rows.
        if (
            scores
            and not has_threshold
            and all(np.shape(actual.get(n, ())) == expected[n].shape for n in first.layouts)
        ):
            yield from ((pool, True) for pool in rankings.pools(sample, group, tries[2]) if pool.is_complete)

    for pool, by_scores in attempts():
        if pool.layouts != first.layouts and scores:
            continue
        if (
            alignment := align(pool, expected, actual, scores, limit, has_threshold=has_threshold, by_scores=by_scores)
        ) is None:
            continue
        wanted = alignment.expected
        if wanted and all(comparators[n].agrees(wanted[n], actual.get(n)) for n in wanted.keys() & comparators.keys()):
            return _Match(pool, alignment, limit)
        match = match if by_scores else _Match(pool, alignment, limit)
        if any(judge.has_failed for judge in comparators.values()):
            break
    return match


def _without_ties(rounding_tolerance: RoundingTolerance, match: _Match) -> RoundingTolerance:
    """The rows have had their ties. Nor may rows that change places count as an effect of rounding the weights."""

    def half_weights() -> list[Tensors]:
        if not (pair := rounding_tolerance.half_weights()):
            return []
        alignment = align(match.pool, pair[0], pair[1], {}, match.limit, has_threshold=False)
        return [alignment.expected, pair[1]] if alignment and alignment.expected else []

    return replace(rounding_tolerance, at_ties=list, half_weights=half_weights)
