"""A toy target: two ONNX files, cut at a tensor that an option names, with the host converting between them."""

from typing import Annotated

from onnxport.core.target import Artifacts, Target
from onnxport.formats.onnx import write_onnx
from onnxport.options.targets import WRITING, TargetOptions
from onnxport.passes.cut import cut
from onnxport.processing import Cast
from onnxport.program import Program
from onnxport.targets.onnx_file import ONNXRUNTIME_CODE, load_onnx, onnx_candidate


class HalvesOptions(TargetOptions):
    halve_at: Annotated[str, WRITING.flag("The tensor between the two halves.", "NAME")] = "middle"


class Halves(Target):
    name = "halves"
    options = HalvesOptions
    checked_in = "onnxruntime"
    caveats = ("The wire between the halves.",)
    code = ONNXRUNTIME_CODE

    def compile(self, model, options, job, folder):
        networks = {}
        for file, ends in (("first.onnx", ([], [options.halve_at])), ("second.onnx", ([options.halve_at], []))):
            half = model.clone()
            cut(half, *ends, job)
            write_onnx(half.onnx, folder / file)
            networks[file] = half.interface()
        first, second = networks.values()
        first.outputs[0].postprocess, second.inputs[0].preprocess = [Cast(dtype="float64")], [Cast(dtype="float32")]
        program = Program.chain(networks)
        (folder / "wire.txt").write_text(options.halve_at)
        candidate = onnx_candidate(folder, program, "first.onnx")
        return Artifacts(program, "first.onnx", [*program.order, "wire.txt"], [candidate])

    def load(self, folder, manifest, job):
        return load_onnx(folder, manifest, job)


TARGET = Halves()
