"""For one check: what the candidate's ranked outputs are held against."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain

from onnxport.core.rows import RowPool
from onnxport.core.running import Rankings, Sample, Tensors
from onnxport.processing import Array
from onnxport.verification.judge import OutputJudge
from onnxport.verification.ranked.alignment import Alignment, align, score_columns
from onnxport.verification.rounding import Leeway
from onnxport.verification.tolerances import Tolerances

_SHOWN_SCORES = 5
"""In limits. A single value may be off by ten, and two scores can move towards each other."""


@dataclass(frozen=True)
class _Match:
    pool: RowPool
    alignment: Alignment
    limit: float


def compare_ranked(
    rankings: Rankings | None,
    judges: Mapping[str, OutputJudge],
    index: int,
    sample: Sample,
    expected: Mapping[str, Array],
    actual: Tensors,
    leeway: Leeway | None,
) -> dict[str, str | None]:
    """Compare the ranked outputs of sample number `index` as sets, where they do not agree as they are.

    Returns the problem of each output that was judged here. The caller judges the others.
    """
    problems: dict[str, str | None] = {}
    if rankings is None:
        return problems
    for group, names in enumerate(rankings.groups):
        own = {name: judges[name] for name in names if name in judges}
        # Under a budget, rows that changed places lower the agreement long before they pass a limit.
        differing = [n for n, judge in own.items() if judge.is_budgeted or not judge.agrees(expected[n], actual.get(n))]
        if not differing or (match := _match(rankings, sample, group, own, expected, actual)) is None:
            continue
        alignment, rest = match.alignment, leeway and _without_ties(leeway, match)
        for name, judge in own.items():
            if alignment.problem and name in differing:
                problems[name] = judge.reject(index, sample.name, actual.get(name), alignment.problem)
            elif name in alignment.expected:
                judge.note_rows(sample, is_partial=alignment.is_partial)
                problems[name] = judge.compare(index, sample.name, actual.get(name), rest, alignment.expected[name])
    return problems


def reaches(limit: float, *, budgeted: bool) -> tuple[float, float]:
    """How far a score may move, as a share of its size: if it is in no output, and if it is in one.

    In the first case only the order shows its error. In the second, its value is judged as well.
    """
    return (Tolerances("fp16").limits.relative_l2, limit) if budgeted else (limit, _SHOWN_SCORES * limit)


def _match(
    rankings: Rankings,
    sample: Sample,
    group: int,
    judges: dict[str, OutputJudge],
    expected: Mapping[str, Array],
    actual: Tensors,
) -> _Match | None:
    """With the first pool that explains the candidate's rows, or else with the fullest."""
    limit, match = max(judge.limits.relative_l2 for judge in judges.values()), None
    budgeted = any(judge.is_budgeted for judge in judges.values())
    narrow, wide = reaches(limit, budgeted=budgeted)
    pools = rankings.pools(sample, group, narrow)
    if (first := next(pools, None)) is None:
        return None
    scores = score_columns(first, expected)
    for pool in chain([] if budgeted and scores else [first], rankings.pools(sample, group, wide) if scores else pools):
        own = scores if pool.layouts == first.layouts else {}
        if (alignment := align(pool, expected, actual, own, limit, budgeted=budgeted)) is None:
            continue
        match, wanted = _Match(pool, alignment, limit), alignment.expected
        agrees = wanted and all(judges[n].agrees(wanted[n], actual.get(n)) for n in wanted.keys() & judges.keys())
        if agrees or any(judge.has_failed for judge in judges.values()):
            break
    return match


def _without_ties(leeway: Leeway, match: _Match) -> Leeway:
    """The rows have had their ties. Nor may rows that change places count as an effect of rounding the weights."""

    def half_weights() -> list[Tensors]:
        if not (pair := leeway.half_weights()):
            return []
        alignment = align(match.pool, pair[0], pair[1], {}, match.limit, budgeted=False)
        return [alignment.expected, pair[1]] if alignment and alignment.expected else []

    return replace(leeway, at_ties=list, half_weights=half_weights)
