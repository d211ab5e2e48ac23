"""The runtimes on a Rockchip board."""

from collections.abc import Callable
from pathlib import Path

from onnxport.core.errors import OnnxportError
from onnxport.core.manifest import Manifest
from onnxport.core.target import Language, Runtime
from onnxport.targets.rknn.chips import LITE_CHIPS
from onnxport.targets.rknn.details import Details

_NOT_RUN = "This program has not run on a board."


def _in_python(manifest: Manifest, file: str) -> Runtime:
    if (chip := manifest.target.details(Details).chip) not in LITE_CHIPS:
        raise OnnxportError(f"Rockchip has no Python runtime for the {chip}.", "Use --language c.")
    shapes = [
        port.shape if port.shape and all(isinstance(size, int) for size in port.shape) else None
        for port in manifest.interface_of(file).outputs
    ]
    source = Path(__file__).with_name("rknn_network.py")
    return Runtime(source, "rknn-toolkit-lite2 2.3 or newer", "rknn-toolkit-lite2", {"shapes": shapes}, _NOT_RUN)


CODE: dict[Language, Callable[[Manifest, str], Runtime]] = {"python": _in_python}
