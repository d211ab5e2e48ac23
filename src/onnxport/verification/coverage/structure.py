"""The structural comparison: whether a part that no input reached is the same in both models."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Set
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.core.traversal import all_graphs, all_nodes, subgraphs
from onnxport.errors import RunError
from onnxport.options.targets import RewriteOptions
from onnxport.passes.branches import EMPTY_UNFIT_BRANCHES, is_emptied
from onnxport.passes.graph import is_op, varying_values
from onnxport.passes.standard import standard_passes
from onnxport.passes.tidy import inline_functions
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.verification.coverage.fingerprints import Fingerprints, stored, weight_digest
from onnxport.verification.coverage.sites import Bound, Branch, Table, find_sites, is_float_constant, is_weight

_MARK = "onnxport.branch."
_SMALLEST_BOUND, _LARGEST_BOUND = 1e-3, 1e4
"""Beyond these, a bound guards against a division by zero or an overflow, which no ordinary input meets."""


class Form:
    """A model with its sites."""

    def __init__(self, model: Model) -> None:
        if model.onnx.functions:
            model = model.clone()
            inline_functions(model.onnx)
        self.model, self.sites = model, find_sites(model.onnx.graph)
        self.branches = [site for site in self.sites if isinstance(site, Branch)]
        self.tables = [site for site in self.sites if isinstance(site, Table)]
        self.bounds = [site for site in self.sites if isinstance(site, Bound)]

    @cached_property
    def names(self) -> set[str]:
        return {value.name for value in self.model.onnx.graph.inputs if value.name} | {
            value.name for node in all_nodes(self.model.onnx.graph) for value in node.outputs if value.name
        }


class Structure:
    """Compares the two as they are. Where they differ, it simplifies both and compares again."""

    def __init__(
        self, source: Form, candidate: Callable[[], Model], job: Job, precisions: Set[Precision], *, is_export: bool
    ) -> None:
        self.source, self._candidate, self._job, self._is_export = source, candidate, job, is_export
        self._half, self._is_quantised = precisions != {Precision.FP32}, any(each.is_quantized for each in precisions)
        self._digest = cache(lambda table: weight_digest(table.tensor, half=self._half))

    @cached_property
    def candidate(self) -> Form:
        return Form(self._candidate())

    @cached_property
    def _simplified(self) -> tuple[Form, Form]:
        source, candidate = self.source.model.clone(), self.candidate.model.clone()
        for number, branch in enumerate(Form(source).branches):
            if branch.body is not None:
                branch.body.name = f"{_MARK}{number}"
        job = self._job.unrecorded()
        # Our export has fixed the sizes. Another file may still run such a branch at other ones.
        if self._is_export or any(map(is_emptied, all_graphs(candidate.onnx.graph))):
            EMPTY_UNFIT_BRANCHES.run(source, job)
        for model in (source, candidate):
            with suppress(RunError):
                for step in standard_passes(RewriteOptions(), job, default_opset=candidate.onnx.opset_imports.get("")):
                    step.run(model, job)
        return Form(source), Form(candidate)

    def same_branches(self, unrun: Collection[Branch]) -> dict[Branch, bool]:
        """For those that hold something to get wrong, and that do not lie inside another."""
        live = _live(self.source.model.onnx.graph, unrun) if unrun else set()
        branches = [branch for branch in unrun if _matters(branch, live, unrun)]
        changed = self._unmatched(branches, live, self.candidate) if branches else []
        if not changed:
            return dict.fromkeys(branches, True)
        source, candidate = self._simplified
        twins = {branch: self._twin(branch, source) for branch in changed}
        # A branch that simplification removes cannot run at these sizes.
        left = self._unmatched([twin for twin in twins.values() if twin], live, candidate, source)
        return {branch: twins.get(branch) not in left for branch in branches}

    def _twin(self, branch: Branch, simplified: Form) -> Branch | None:
        if branch.body is None:
            name = branch.node.outputs[0].name
            same = (each for each in simplified.branches if each.node.outputs[0].name == name)
            return next((each for each in same if each.side == branch.side), branch)
        mark = f"{_MARK}{self.source.branches.index(branch)}"
        marked = (each for each in simplified.branches if each.body is not None and each.body.name == mark)
        return next((each for each in marked if each.body is not None and not is_emptied(each.body)), None)

    def _unmatched(
        self, branches: list[Branch], live: set[ir.Value], candidate: Form, source: Form | None = None
    ) -> list[Branch]:
        if not branches:
            return []
        known = {str(value.name) for value in live} & candidate.names & (source or self.source).names
        prints = Fingerprints(known, half=self._half)

        def digest(branch: Branch) -> tuple[bool, bytes]:
            return branch.side, prints.of([*branch.conditions, *branch.results])

        theirs = set(map(digest, candidate.branches))
        return [branch for branch in branches if digest(branch) not in theirs]

    def changed_rows(self, table: Table) -> Array:
        """For each row, whether the candidate cannot be shown to hold it."""
        changed = self._changed_rows(table, self.candidate)
        if not changed.all() or self._is_quantised:
            return changed
        source, candidate = self._simplified
        alike = [each for each in source.tables if each.rows == table.rows]
        twins = [each for each in alike if each.node.outputs[0].name == table.node.outputs[0].name] or alike
        # Without a twin, its indices turned out to be constant, so no input can read the other rows.
        return np.asarray(
            np.any([np.zeros_like(changed), *(self._changed_rows(twin, candidate) for twin in twins)], axis=0)
        )

    def _changed_rows(self, table: Table, candidate: Form) -> Array:
        alike = [each for each in candidate.tables if each.rows == table.rows and each.tensor.size == table.tensor.size]
        named = [each for each in alike if each.node.outputs[0].name == table.node.outputs[0].name]
        best = np.ones(table.rows, bool)
        for other in named or alike:
            if other.axis == table.axis and (
                other.tensor is table.tensor or self._digest(other) == self._digest(table)
            ):
                return np.zeros(table.rows, bool)
        for other in named or alike:
            ours, theirs = (
                np.moveaxis(stored(each.tensor, half=self._half), each.axis, 0).reshape(table.rows, -1)
                for each in (table, other)
            )
            best = min(best, np.asarray((ours != theirs).any(1)), key=np.count_nonzero)
        return best

    def changed_bounds(self) -> tuple[list[Bound], list[Bound]]:
        """Those of the source that the candidate may lack, and the other way round."""
        return _lacking(self.source, self.candidate), _lacking(self.candidate, self.source)

    def has_other_activations(self) -> bool:
        """As when a HardSwish was written out with a Clip."""
        return _bends(self.source) != _bends(self.candidate)

    def has_lost_or_gained(self, bound: Bound) -> bool:
        """Whether the number of such bounds differs, and no activation that was written out can explain that."""
        if bound.kind == "bend":
            return False
        for ours, theirs in self._pairs():
            counts = [sum(_kind(each) == _kind(bound) for each in form.bounds) for form in (ours, theirs)]
            if _bends(ours) != _bends(theirs) or counts[0] == counts[1]:
                return False
        return True

    def _pairs(self) -> Iterator[tuple[Form, Form]]:
        yield self.source, self.candidate
        yield self._simplified


def _kind(bound: Bound) -> tuple[str, float]:
    return bound.kind, float(f"{bound.at:.3g}")  # float16 rounds a bound.


def _bends(form: Form) -> Counter[tuple[str, float]]:
    return Counter(_kind(each) for each in form.bounds if each.kind == "bend")


def _lacking(ours: Form, theirs: Form) -> list[Bound]:
    """A bound is matched by the name of a tensor beside it. Where the names changed, only their number can tell."""
    lost = Counter(map(_kind, ours.bounds)) - Counter(map(_kind, theirs.bounds))
    places = {(_kind(each), value.name) for each in theirs.bounds for value in (each.value, each.node.outputs[0])}
    return [
        bound
        for bound in ours.bounds
        if (not bound.at or _SMALLEST_BOUND < abs(bound.at) < _LARGEST_BOUND)
        and all((_kind(bound), value.name) not in places for value in (bound.value, bound.node.outputs[0]))
        and (_kind(bound) in lost or bound.node.outputs[0].name in theirs.names)
    ]


def _live(graph: ir.Graph, unrun: Collection[Branch]) -> set[ir.Value]:
    """The values whose contents reached an output. A condition's did not: many values give the same choice."""
    skipped = {(branch.node, branch.side) for branch in unrun}
    live, waiting = set[ir.Value](), list(graph.outputs)
    while waiting:
        if (value := waiting.pop()) in live:
            continue
        live.add(value)
        if (node := value.producer()) is None:
            continue
        if is_op(node, "If", "Where"):
            sides = (Branch(node, side) for side in (True, False) if (node, side) not in skipped)
            waiting += [result for branch in sides for result in branch.results]
        else:
            waiting += filter(None, node.inputs)
            waiting += [out for body in subgraphs(node) if (node, True) not in skipped for out in body.outputs]
    return live.union(graph.inputs)


def _matters(branch: Branch, live: set[ir.Value], unrun: Collection[Branch]) -> bool:
    """Whether it has weights that nothing else used, or is chosen by the input's values."""
    graph = branch.node.graph
    if any(other.body is not None and graph in all_graphs(other.body) for other in unrun):
        return False
    seen, waiting = set(live), list(branch.results)
    has_body = branch.body is not None
    while waiting:
        value = waiting.pop()
        if is_weight(value) or (has_body and is_float_constant(value)):
            return True
        if value not in seen and (node := value.producer()):
            waiting += [*filter(None, node.inputs), *(out for body in subgraphs(node) for out in body.outputs)]
        seen.add(value)
    return has_body and isinstance(graph, ir.Graph) and branch.conditions[0] in varying_values(graph)
