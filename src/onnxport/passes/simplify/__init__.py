"""Simplification: passes that keep the answer, repeated until none of them finds anything."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial

import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError, did_you_mean
from onnxport.passes.editor import Editor
from onnxport.passes.graph import remove_dead
from onnxport.passes.shapes import INFERRED, infer_shapes
from onnxport.passes.simplify.adaptive_pools import ROLL_UP_POOLS
from onnxport.passes.simplify.constant_operands import CONSTANT_RESHAPES, SCALAR_RANGES
from onnxport.passes.simplify.folding import FOLD_WEIGHTS, fold_constants, merge_duplicates
from onnxport.passes.simplify.fusing import FUSE_BATCH_NORM, FUSE_GEMM, FUSE_PAD, FUSE_SCALE_SHIFT
from onnxport.passes.simplify.merging import MERGE_CASTS, MERGE_RESHAPES, MERGE_SLICES, MERGE_TRANSPOSES
from onnxport.passes.simplify.no_ops import REMOVE_NO_OPS
from onnxport.passes.simplify.unfuse import unfuse
from onnxport.passes.tidy import inline_functions, lift_constants

Rewrite = Callable[[Editor], int]
_RULES = (
    REMOVE_NO_OPS,
    FOLD_WEIGHTS,
    CONSTANT_RESHAPES,
    MERGE_RESHAPES,
    MERGE_TRANSPOSES,
    MERGE_SLICES,
    MERGE_CASTS,
    SCALAR_RANGES,
    ROLL_UP_POOLS,
    FUSE_PAD,
    FUSE_GEMM,
    FUSE_BATCH_NORM,
    FUSE_SCALE_SHIFT,
)
_FIRST: dict[str, tuple[Rewrite, str]] = {
    "inline-functions": (lambda editor: inline_functions(editor.model), "inlined {}"),
    "unfuse": (unfuse, "wrote {} of onnxruntime's fused node(s) as standard ones"),
    "remove-dead-nodes": (lambda editor: remove_dead(editor.model.graph), "removed {}"),
}
_REPEATED: dict[str, tuple[Rewrite, str]] = {
    "fold-constants": (fold_constants, "removed {} node(s)"),
    "lift-constants": (lift_constants, "made {} Constant node(s) into initializers"),
    **{rule.name: (rule.apply, rule.change) for rule in _RULES},
    "merge-duplicates": (merge_duplicates, "removed {} node(s)"),
}
PASS_NAMES = (*_FIRST, *_REPEATED)
_MAX_ROUNDS = 12
_MIN_OPSET = 7
"""Before it, broadcasting had other rules."""


def check_skipped(names: list[str], others: Collection[str] = ()) -> None:
    """Raise an error for a name in --skip-pass that is neither a simplifying pass nor one of `others`."""
    known = (*PASS_NAMES, *others)
    for name in names:
        if name not in known:
            raise OnnxportError(
                f"--skip-pass {name}: there is no such simplifying pass.",
                did_you_mean(name, known, f"The passes are: {', '.join(known)}"),
            )


class Simplifier:
    """Yields the simplifying passes one by one, since whether there is another round depends on the last."""

    def __init__(self, job: Job, skipped: Collection[str] = ()) -> None:
        """`skipped` names the passes to leave out."""
        self._skipped = skipped
        self._repeated = dict(_REPEATED)
        if not job.constraints.static_shapes:  # Such a runtime repeats a constant itself, as it loads the file.
            self._repeated["fold-constants"] = (partial(fold_constants, repeats=False), _REPEATED["fold-constants"][1])
        self._counts: Counter[str] = Counter()
        self._editors: dict[ir.Model, Editor] = {}
        self._shapes_are_stale = True

    def passes(self) -> Iterator[Pass]:
        self._shapes_are_stale = True
        self._editors.clear()
        yield from self._passes(_FIRST)
        for _ in range(_MAX_ROUNDS):
            before = self._counts.total()
            yield Pass("infer-shapes", self._start_round)
            yield from self._passes(self._repeated)
            if self._counts.total() == before:
                return

    def _passes(self, rewrites: dict[str, tuple[Rewrite, str]]) -> Iterator[Pass]:
        return (self._pass(name, *rewrite) for name, rewrite in rewrites.items() if name not in self._skipped)

    def _pass(self, name: str, rewrite: Rewrite, change: str) -> Pass:
        def run(model: Model, job: Job) -> str | None:
            count = 0
            for onnx in model.graphs.values():
                if onnx.opset_imports.get("", 0) < _MIN_OPSET:
                    continue
                with _only_what_is_inferred(onnx):
                    count += rewrite(self._editors.setdefault(onnx, Editor(onnx)))
            self._counts[name] += count
            if count and name in ("fold-constants", CONSTANT_RESHAPES.name):
                self._shapes_are_stale = True
            return change.format(self._counts[name]) if count else None

        return Pass(name, run)

    def _start_round(self, model: Model, job: Job) -> None:
        self._editors.clear()
        if self._shapes_are_stale:
            for onnx in model.graphs.values():
                infer_shapes(onnx)
        self._shapes_are_stale = False


@contextmanager
def _only_what_is_inferred(model: ir.Model) -> Iterator[None]:
    """Hide from a rewrite the shapes that outputs declare, which are often wrong, and sizes of -1."""
    declared = {value.name: value.shape for value in (*model.graph.inputs, *model.graph.outputs)}
    for value in model.graph.inputs:
        if value.shape is not None:
            sizes = list(value.shape)
            value.shape = ir.Shape(size if _is_promised(size, sizes) else None for size in sizes)
    for value in model.graph.outputs:
        if value.producer():
            value.shape = value.meta.get(INFERRED)
    try:
        yield
    finally:
        for value in model.graph.outputs:
            value.meta[INFERRED] = value.shape
            value.shape = declared[value.name]
        for value in model.graph.inputs:
            value.shape = declared[value.name]


def _is_promised(size: int | ir.SymbolicDim, sizes: list[int | ir.SymbolicDim]) -> bool:
    """Whether an input's size can be trusted: a number from 0, or a name that only one of its axes has."""
    return size >= 0 if isinstance(size, int) else size.value != "?" and sizes.count(size) == 1
