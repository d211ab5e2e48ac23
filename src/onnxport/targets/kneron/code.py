"""Kneron PLUS as the runtime, for the .nef file that the user compiles from the bundle."""

from dataclasses import replace
from pathlib import Path

from onnxport.core.board import Library
from onnxport.core.manifest import Manifest
from onnxport.core.target import Runtime, RuntimesByLanguage, Symbol
from onnxport.errors import OnnxportError
from onnxport.processing import Normalize
from onnxport.program.images import normalization
from onnxport.program.ports import Input

_MODES = {
    (128, 1): "KP_NORMALIZE_CUSTOMIZED_SUB128",
    (128, 256): "KP_NORMALIZE_KNERON",
    (128, 128): "KP_NORMALIZE_TENSOR_FLOW",
    (127.5, 127.5): "KP_NORMALIZE_TENSOR_FLOW",
    (0, 255): "KP_NORMALIZE_YOLO",
    (0, 256): "KP_NORMALIZE_YOLO",
}
"""By mean and std. The hardware only subtracts 128 or halves, and the input's own scale does the rest."""
_RADIXES = {
    "KP_NORMALIZE_CUSTOMIZED_SUB128": 0,
    "KP_NORMALIZE_KNERON": 8,
    "KP_NORMALIZE_TENSOR_FLOW": 7,
    "KP_NORMALIZE_YOLO": 7,
}
"""The NPU divides its input by scale * 2^radix, so a mode is right only with this radix at a scale of 1."""
_MAKEFILE = """
KNERON_PLUS ?= kneron_plus
RUNTIME_FLAGS += -isystem $(KNERON_PLUS)/include
RUNTIME_LIBS += -L$(KNERON_PLUS)/build/bin -lkplus
"""
LIBRARY = Library("kplus", ("kp_core.h", "kp_inference.h"), "KNERON_PLUS")
_CMAKE = "link_runtime(KNERON_PLUS HEADER kp_core.h NAMES kplus FOLDERS include build/bin)"


def _mode_of(port: Input) -> str:
    """Return the normalisation mode of Kneron PLUS that has the port's mean and std."""
    step = normalization(port) or Normalize(mean=[0], std=[1])
    is_uniform = len({*step.mean}) == len({*step.std}) == 1
    if port.kind != "image" or not is_uniform or (step.mean[0], step.std[0]) not in _MODES:
        raise OnnxportError(
            f"Kneron PLUS sends pictures, and has no mode that makes the input {port.name!r} of this bundle from one.",
            "Export with --mean, --std and --bake-normalization. Plain pixels have a mean of 0 and a std of 1.",
        )
    return _MODES[step.mean[0], step.std[0]]


def _as_pixels(port: Input) -> Input:
    """The port as the device takes it: it normalises the pixels and lays them out itself."""
    shape = port.shape or []
    if shape[:1] != [1]:
        raise OnnxportError("Kneron PLUS sends one picture at a time.", "Export with a batch of 1 in --shape.")
    on_host = [step for step in port.preprocess if step.keeps_pixels]
    if port.layout == "NCHW":
        shape = [shape[axis] for axis in (0, 2, 3, 1)]
    absorbed = port.preprocess[len(on_host) :]
    return port.model_copy(
        update={"preprocess": on_host, "absorbed": absorbed, "dtype": "uint8", "layout": "NHWC", "shape": shape}
    )


def _in_c(manifest: Manifest, file: str) -> Runtime:
    chip = (manifest.target.model_extra or {}).get("chip")
    if chip == "kl530":
        raise OnnxportError(
            "onnxport's programs use Kneron PLUS, which does not list the KL530 among its devices.",
            "Load the compiled model with the KL530's own SDK, and follow the processing steps in the manifest.",
        )
    interface, compiled = manifest.program.networks[file], f"{file.removesuffix('.onnx')}.nef"
    modes = {_mode_of(port) for port in interface.inputs}
    if len(modes) > 1:
        raise OnnxportError("The inputs need different modes of normalisation.", "Export with --bake-normalization.")
    # The default order of the older chips is their own, and not that of the ONNX file.
    order = "DEFAULT" if chip == "kl730" else "CHW"
    mode = modes.pop()
    note = (
        "Compile the bundle's model with Kneron's toolchain, and put the .nef file beside it under the same name. "
        "For a device without firmware, name its files in KNERON_SCPU_FIRMWARE and KNERON_NCPU_FIRMWARE. "
        "This program has not run on a device."
    )
    return Runtime(
        Path(__file__).with_name("kneron_network.c"),
        "Kneron PLUS 3.1.2 or newer" if chip == "kl730" else "Kneron PLUS 3.1 or newer",
        _MAKEFILE,
        {
            "normalize_mode": Symbol(mode),
            "input_radix": _RADIXES[mode],
            "output_order": Symbol(f"KP_CHANNEL_ORDERING_{order}"),
        },
        note,
        compiled,
        interface.model_copy(update={"inputs": [_as_pixels(port) for port in interface.inputs]}),
        cmake=_CMAKE,
        library=LIBRARY,
        module="kp",
    )


def _in_python(manifest: Manifest, file: str) -> Runtime:
    runtime, outputs = _in_c(manifest, file), manifest.program.networks[file].outputs
    shapes = [[size if isinstance(size, int) else -1 for size in port.shape or [-1]] for port in outputs]
    settings = {**runtime.settings, "shapes": shapes}
    return replace(runtime, source=runtime.source.with_suffix(".py"), needs="KneronPLUS-3.*.whl", settings=settings)


CODE: RuntimesByLanguage = {"python": _in_python, "c": _in_c}
