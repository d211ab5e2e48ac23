"""The code in the report: on the board, and on a PC with the ONNX file."""

from onnxport.codegen.flow import add_flow
from onnxport.codegen.script import Script, literal
from onnxport.core.manifest import Manifest
from onnxport.core.target import Snippet
from onnxport.targets.onnx_file import onnxruntime_code
from onnxport.targets.rknn.chips import LITE_CHIPS
from onnxport.targets.rknn.details import Details


def snippets(manifest: Manifest) -> list[Snippet]:
    note = "This needs a board, and has not run on one."
    if manifest.target.details(Details).chip not in LITE_CHIPS:
        note += " For this chip, take the same steps around Rockchip's C API."
    on_a_pc = [
        Snippet(f"On a PC: {file} in onnxruntime", onnxruntime_code(manifest, {file: interface}))
        for file, interface in manifest.companions.items()
    ]
    return [Snippet("On the board, in rknn-toolkit-lite2", _on_the_board(manifest), note), *on_a_pc]


def _on_the_board(manifest: Manifest) -> str:
    script = Script("from rknnlite.api import RKNNLite")
    script.add(
        "rknn = RKNNLite()",
        f"if rknn.load_rknn({literal(str(manifest.target.file))}) or rknn.init_runtime():",
        '    raise SystemExit("The NPU could not load the model.")',
        "",
    )

    def run_line(fed: list[str]) -> str:
        return f"rknn.inference([{', '.join(f'np.ascontiguousarray({name})' for name in fed)}])"

    add_flow(script, manifest, [(manifest.ends, run_line)])
    script.add("rknn.release()")
    return str(script)
