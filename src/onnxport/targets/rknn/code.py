"""The code in the report: on the board, and on a PC with the ONNX file."""

from functools import partial

from onnxport.codegen.flow import add_flow
from onnxport.codegen.script import Script, literal
from onnxport.core.manifest import Manifest
from onnxport.core.target import Snippet
from onnxport.targets.onnx_file import onnxruntime_code
from onnxport.targets.rknn.chips import LITE_CHIPS
from onnxport.targets.rknn.details import Details, onnx_stages


def snippets(manifest: Manifest) -> list[Snippet]:
    note = "This needs a board, and has not run on one."
    if manifest.target.details(Details).chip not in LITE_CHIPS:
        note += " For this chip, take the same steps around Rockchip's C API."
    sources = onnx_stages(manifest)
    return [
        Snippet("On the board, in rknn-toolkit-lite2", _on_the_board(manifest), note),
        Snippet(f"On a PC: {' and '.join(sources)} in onnxruntime", onnxruntime_code(manifest, sources)),
    ]


def _on_the_board(manifest: Manifest) -> str:
    script, stages = Script("from rknnlite.api import RKNNLite"), manifest.chain
    runtimes = {file: "rknn" if file == manifest.target.file else script.variable("encoder") for file in stages}
    for file, runtime in runtimes.items():
        script.add(
            f"{runtime} = RKNNLite()",
            f"if {runtime}.load_rknn({literal(file)}) or {runtime}.init_runtime():",
            '    raise SystemExit("The NPU could not load the model.")',
            "",
        )

    def run_line(runtime: str, fed: list[str]) -> str:
        return f"{runtime}.inference([{', '.join(f'np.ascontiguousarray({name})' for name in fed)}])"

    add_flow(script, manifest, [(ports, partial(run_line, runtimes[file])) for file, ports in stages.items()])
    script.add(*(f"{runtime}.release()" for runtime in runtimes.values()))
    return str(script)
