"""The structural comparison: whether a part that no input reached is the same in both models."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Set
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
from onnxport.passes.constants import attribute, tensor_of
from onnxport.passes.graph import is_op, varying_values
from onnxport.passes.standard import standard_passes
from onnxport.passes.tidy import inline_functions
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.verification.coverage.sites import Bound, Branch, Table, find_sites, is_float_constant, is_weight

_MARK = "onnxport.branch."
_SMALLEST_BOUND, _LARGEST_BOUND = 1e-3, 1e4
"""Beyond these, a bound guards against a division by zero or an overflow, which no ordinary input meets."""

_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class ModelSites:
    """A model with its sites."""

    def __init__(self, model: Model) -> None:
        if model.onnx.functions:
            model = model.clone()
            inline_functions(model.onnx)
        self.model = model
        self.sites = find_sites(model.onnx.graph)
        self.branches = [site for site in self.sites if isinstance(site, Branch)]
        self.tables = [site for site in self.sites if isinstance(site, Table)]
        self.bounds = [site for site in self.sites if isinstance(site, Bound)]

    @cached_property
    def names(self) -> set[str]:
        return {value.name for value in self.model.onnx.graph.inputs if value.name} | {
            value.name for node in all_nodes(self.model.onnx.graph) for value in node.outputs if value.name
        }


class Structure:
    """Compares the graphs of the source and the candidate. Where they differ, it simplifies both and compares again."""

    def __init__(
        self,
        source: ModelSites,
        candidate: Callable[[], Model],
        job: Job,
        precisions: Set[Precision],
        *,
        is_export: bool,
    ) -> None:
        self.source = source
        self._candidate = candidate
        self._job = job
        self._is_export = is_export
        self._half = precisions != {Precision.FP32}
        self._is_quantised = any(each.is_quantized for each in precisions)
        self._digest = cache(lambda table: weight_digest(table.tensor, half=self._half))

    @cached_property
    def candidate(self) -> ModelSites:
        return ModelSites(self._candidate())

    @cached_property
    def _simplified(self) -> tuple[ModelSites, ModelSites]:
        source, candidate = self.source.model.clone(), self.candidate.model.clone()
        for number, branch in enumerate(ModelSites(source).branches):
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
        return ModelSites(source), ModelSites(candidate)

    def same_branches(self, unrun: Collection[Branch]) -> dict[Branch, bool]:
        """Return for each branch that did not run whether the candidate has the same one.

        Branches that hold nothing to get wrong, or that lie inside another, are left out.
        """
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

    def _twin(self, branch: Branch, simplified: ModelSites) -> Branch | None:
        """Return the same branch in the simplified source, or None if simplification removed it."""
        if branch.body is None:
            name = branch.node.outputs[0].name
            same = (each for each in simplified.branches if each.node.outputs[0].name == name)
            return next((each for each in same if each.side == branch.side), branch)
        mark = f"{_MARK}{self.source.branches.index(branch)}"
        marked = (each for each in simplified.branches if each.body is not None and each.body.name == mark)
        return next((each for each in marked if each.body is not None and not is_emptied(each.body)), None)

    def _unmatched(
        self, branches: list[Branch], live: set[ir.Value], candidate: ModelSites, source: ModelSites | None = None
    ) -> list[Branch]:
        """Return the branches whose fingerprint no branch of the candidate has."""
        if not branches:
            return []
        known = {str(value.name) for value in live} & candidate.names & (source or self.source).names
        prints = Fingerprints(known, half=self._half)

        def digest(branch: Branch) -> tuple[bool, bytes]:
            return branch.side, prints.of([*branch.conditions, *branch.results])

        in_candidate = set(map(digest, candidate.branches))
        return [branch for branch in branches if digest(branch) not in in_candidate]

    def changed_rows(self, table: Table) -> Array:
        """Return for each row of the table whether the candidate cannot be shown to hold it."""
        changed = self._changed_rows(table, self.candidate)
        if not changed.all() or self._is_quantised:
            return changed
        source, candidate = self._simplified
        alike = [each for each in source.tables if each.rows == table.rows]
        twins = [each for each in alike if each.node.outputs[0].name == table.node.outputs[0].name] or alike
        # Without a twin, its indices turned out to be constant, so no input can read the other rows.
        in_any_twin = np.zeros_like(changed)
        for twin in twins:
            in_any_twin |= self._changed_rows(twin, candidate)
        return in_any_twin

    def _changed_rows(self, table: Table, candidate: ModelSites) -> Array:
        alike = [each for each in candidate.tables if each.rows == table.rows and each.tensor.size == table.tensor.size]
        named = [each for each in alike if each.node.outputs[0].name == table.node.outputs[0].name]
        best = np.ones(table.rows, bool)
        for other in named or alike:
            if other.axis == table.axis and (
                other.tensor is table.tensor or self._digest(other) == self._digest(table)
            ):
                return np.zeros(table.rows, bool)
        for other in named or alike:
            source_rows, candidate_rows = (
                np.moveaxis(_stored_values(each.tensor, half=self._half), each.axis, 0).reshape(table.rows, -1)
                for each in (table, other)
            )
            best = min(best, np.asarray((source_rows != candidate_rows).any(1)), key=np.count_nonzero)
        return best

    def changed_bounds(self) -> tuple[list[Bound], list[Bound]]:
        """Return the bounds of the source that the candidate may lack, and those that only the candidate may have."""
        return _lacking(self.source, self.candidate), _lacking(self.candidate, self.source)

    def has_other_activations(self) -> bool:
        """Whether the models' activations differ, as when a HardSwish was written out with a Clip."""
        return _bends(self.source) != _bends(self.candidate)

    def has_lost_or_gained(self, bound: Bound) -> bool:
        """Whether the number of such bounds differs, and no activation that was written out can explain that."""
        if bound.kind == "bend":
            return False
        for source, candidate in self._pairs():
            counts = [sum(_kind(each) == _kind(bound) for each in form.bounds) for form in (source, candidate)]
            if _bends(source) != _bends(candidate) or counts[0] == counts[1]:
                return False
        return True

    def _pairs(self) -> Iterator[tuple[ModelSites, ModelSites]]:
        yield self.source, self.candidate
        yield self._simplified


def _kind(bound: Bound) -> tuple[str, float]:
    return bound.kind, float(f"{bound.at:.3g}")  # float16 rounds a bound.


def _bends(form: ModelSites) -> Counter[tuple[str, float]]:
    return Counter(_kind(each) for each in form.bounds if each.kind == "bend")


def _lacking(model: ModelSites, other: ModelSites) -> list[Bound]:
    """Return the bounds of one model that the other may lack.

    A bound is matched by the name of a tensor beside it. Where the names changed, only their number can tell.
    """
    lost = Counter(map(_kind, model.bounds)) - Counter(map(_kind, other.bounds))
    places = {(_kind(each), value.name) for each in other.bounds for value in (each.value, each.node.outputs[0])}
    return [
        bound
        for bound in model.bounds
        if (not bound.at or _SMALLEST_BOUND < abs(bound.at) < _LARGEST_BOUND)
        and all((_kind(bound), value.name) not in places for value in (bound.value, bound.node.outputs[0]))
        and (_kind(bound) in lost or bound.node.outputs[0].name in other.names)
    ]


def _live(graph: ir.Graph, unrun: Collection[Branch]) -> set[ir.Value]:
    """Return the values whose contents reached an output. A condition's did not: many values give the same choice."""
    skipped = {(branch.node, branch.side) for branch in unrun}
    live = set[ir.Value]()
    waiting = list(graph.outputs)
    while waiting:
        value = waiting.pop()
        if value in live:
            continue
        live.add(value)
        if (node := value.producer()) is None:
            continue
        if is_op(node, "If", "Where"):
            sides = (Branch(node, side) for side in (True, False) if (node, side) not in skipped)
            waiting += [result for branch in sides for result in branch.results]
        else:
            waiting += filter(None, node.inputs)
            if (node, True) not in skipped:
                waiting += [out for body in subgraphs(node) for out in body.outputs]
    return live.union(graph.inputs)


def _matters(branch: Branch, live: set[ir.Value], unrun: Collection[Branch]) -> bool:
    """Whether the branch has weights that nothing else used, or is chosen by the input's values."""
    graph = branch.node.graph
    if any(other.body is not None and graph in all_graphs(other.body) for other in unrun):
        return False
    seen = set(live)
    waiting = list(branch.results)
    has_body = branch.body is not None
    while waiting:
        value = waiting.pop()
        if is_weight(value) or (has_body and is_float_constant(value)):
            return True
        if value not in seen and (node := value.producer()):
            waiting += [*filter(None, node.inputs), *(out for body in subgraphs(node) for out in body.outputs)]
        seen.add(value)
    return has_body and isinstance(graph, ir.Graph) and branch.conditions[0] in varying_values(graph)


def _stored_values(tensor: ir.TensorProtocol, *, half: bool) -> Array:
    """Return a tensor's values. With `half`, floats are rounded as a float16 build holds them."""
    with np.errstate(over="ignore"):
        return tensor.numpy().astype(np.float16) if half and tensor.dtype in _FLOATS else tensor.numpy()


def weight_digest(tensor: ir.TensorProtocol, *, half: bool) -> bytes:
    array = _stored_values(tensor, half=half)
    content = repr(array.tolist()).encode() if array.dtype.kind in "OSU" else np.ascontiguousarray(array).tobytes()
    return _digest(array.dtype.name, array.shape, hashlib.sha256(content).digest())


class Fingerprints:
    """Digests of how values are computed. Equal digests mean equal nodes and weights, whatever their names.

    `known` names the tensors that count as equal by their name. `half` overlooks what a float16 build changes.
    """

    def __init__(self, known: Collection[str], *, half: bool) -> None:
        self._known, self._half = known, half
        self._digests: dict[ir.Value | None, bytes] = {None: b""}

    def of(self, values: Iterable[ir.Value | None]) -> bytes:
        """Return one digest for these values and all that they are computed from."""
        wanted = list(values)
        waiting = list(wanted)  # A graph may be deeper than Python's stack.
        while waiting:
            value = waiting[-1]
            if value is None or value in self._digests:
                waiting.pop()
            elif (digest := self._leaf(value)) is not None:
                self._digests[value] = digest
            elif missing := [each for each in _operands(value) if each not in self._digests]:
                waiting += missing
            else:
                self._digests[value] = self._computed(value)
        return _digest([self._digests[value] for value in wanted])

    def _leaf(self, value: ir.Value) -> bytes | None:
        if (tensor := tensor_of(value)) is not None:
            return weight_digest(tensor, half=self._half)
        if value.name in self._known:
            return _digest(value.name)
        if value.producer() is not None:
            return None
        graph = value.graph
        return _digest(list(graph.inputs).index(value) if graph is not None and value.is_graph_input() else value.name)

    def _computed(self, value: ir.Value) -> bytes:
        node = value.producer()
        assert node is not None
        operands = [self._digests[each] for each in _operands(value)]
        if is_op(node, "Identity"):
            return operands[0]
        if self._half and is_op(node, "Cast") and attribute(node, "to") in _FLOATS:
            return operands[0]
        if is_op(node, "Add", "Mul", "And", "Or", "Equal"):
            operands.sort()
        settings = [
            (name, weight_digest(each.value, half=self._half) if each.type == ir.AttributeType.TENSOR else each.value)
            for name, each in sorted(node.attributes.items())
            if each.type not in (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
        ]
        return _digest(node.domain, node.op_type, settings, operands, value.index())


def _operands(value: ir.Value) -> list[ir.Value | None]:
    node = value.producer()
    assert node is not None
    bodies = subgraphs(node)
    if is_op(node, "If"):  # Files list the two in either order.
        bodies = [node.attributes[name].as_graph() for name in ("then_branch", "else_branch")]
    return [*node.inputs, *(output for body in bodies for output in body.outputs)]


def _digest(*parts: object) -> bytes:
    return hashlib.sha256(repr(parts).encode()).digest()
