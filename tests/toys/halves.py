"""A toy target: a chain of two ONNX files, cut at the tensor `middle`, with the host converting between them."""

from onnxport.core.target import Artifacts, Target
from onnxport.formats.onnx import write_onnx
from onnxport.passes.cut import cut
from onnxport.processing import Cast
from onnxport.targets.onnx_file import chain_candidate, onnxruntime_in_python, reopen_onnx


def build(model, job, folder):
    stages = {}
    for file, ends in (("first.onnx", ([], ["middle"])), ("second.onnx", (["middle"], []))):
        half = model.clone()
        cut(half, *ends, job)
        write_onnx(half.onnx, folder / file)
        stages[file] = half.interface()
    first, second = stages.values()
    first.outputs[0].postprocess, second.inputs[0].preprocess = [Cast(dtype="float64")], [Cast(dtype="float32")]
    candidate = chain_candidate(folder, stages, "first.onnx")
    return Artifacts("first.onnx", first, [candidate], other_parts={"second.onnx": second}, stages=list(stages))


TARGET = Target(
    name="halves",
    accepts=("dense graph",),
    options=frozenset(),
    precisions=("fp32",),
    passes=lambda job: [],
    build=build,
    reopen=reopen_onnx,
    caveats=("The wire between the halves.",),
    code={"python": onnxruntime_in_python},
)
