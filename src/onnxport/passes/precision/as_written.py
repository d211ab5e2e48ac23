"""Running a graph with every float16 tensor in float16, as a GPU or an NPU does.

On a CPU, onnxruntime hands float32 from one float16 operator to the next, so nothing overflows or underflows there.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxport.core.model import MAIN, Model, ModelKind
from onnxport.core.running import Candidate, Run, Runner
from onnxport.core.traversal import all_nodes
from onnxport.formats.onnx import write_onnx
from onnxport.passes.constants import tensor_of
from onnxport.passes.editor import Editor
from onnxport.passes.graph import is_op
from onnxport.passes.precision.formats import HALF, computes_in_half
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.tidy import inline_functions
from onnxport.precision import Precision
from onnxport.runners.ort import onnxruntime, ort_runner

NOTE = "Each fp16 tensor was rounded to fp16, as on a GPU or an NPU. On a CPU, onnxruntime keeps most of them in fp32."


def as_written_runner(graph: Callable[[], ir.Model], scratch: Path) -> Runner:
    """Return a runner that rounds each float16 tensor.

    `graph` gives a copy, and is called when the runner is opened.
    """

    @contextmanager
    def open_rounding() -> Iterator[Run]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            model = graph()
            path = Path(folder) / "model.onnx"
            _round_each_tensor(model)
            write_onnx(model, path)
            with ort_runner(path).open() as run:
                yield run

    runtime = f"onnxruntime {onnxruntime().__version__}, every fp16 tensor rounded"
    return Runner(runtime, open_rounding, concurrent=True)


def as_written_candidates(model: Model, file: str, scratch: Path) -> list[Candidate]:
    """Return such a candidate for a model that somebody else wrote. There is none unless it computes in float16."""
    if model.kind != ModelKind.DENSE or MAIN not in model.graphs or not computes_in_half(model.onnx):
        return []
    interface = model.interface()
    runner = as_written_runner(model.onnx.clone, scratch).through(interface)
    return [Candidate(file, runner, Precision.FP16, interface=interface, note=NOTE)]


def _round_each_tensor(model: ir.Model) -> None:
    inline_functions(model)
    infer_shapes(model)
    editor = Editor(model)
    for node in list(all_nodes(model.graph)):
        for value in node.outputs:
            # Inference knows no types behind an operator of another domain.
            may_be_half = value.type is None or value.type == ir.TensorType(HALF)
            if value.name and may_be_half and not (is_op(node, "Constant") and tensor_of(value)):
                # onnxruntime would widen a single Identity with its neighbours, but leaves two in a row alone.
                _copy(_copy(value, editor), editor)


def _copy(value: ir.Value, editor: Editor) -> ir.Value:
    """Add an Identity behind the value, whose output takes over its name and its readers."""
    producer = value.producer()
    assert producer is not None
    copy = ir.Value(name=value.name, type=value.type, shape=value.shape)
    value.replace_all_uses_with(copy, replace_graph_outputs=True)
    value.name = editor.name(f"{copy.name}_unrounded")
    producer.append(ir.node("Identity", [value], outputs=[copy], name=editor.name(f"{copy.name}_rounding")))
    return copy
