"""Kneron's tools want a name on every node and a shape on every tensor."""

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.passes.constants import static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.shapes import infer_shapes


def _finish(model: Model, job: Job) -> str | None:
    editor, seen, named = Editor(model.onnx), {None, ""}, 0
    for node in model.onnx.graph.all_nodes():
        if node.name in seen or str(node.name).isdigit():
            node.name = editor.name(f"{node.outputs[0].name}_{node.op_type.lower()}")
            named += 1
        seen.add(node.name)
    infer_shapes(model.onnx)
    if unknown := [v.name for node in model.onnx.graph for v in node.outputs if v.name and static_shape(v) is None]:
        job.doubt(
            f"{len(unknown)} tensor(s) have no fixed shape, starting with {unknown[0]!r}. Kneron's compiler needs one."
        )
    return f"named {named} node(s)" if named else None


INFER_SHAPES = Pass("infer-shapes", lambda model, job: infer_shapes(model.onnx))
FINISH = Pass("name-nodes", _finish)
