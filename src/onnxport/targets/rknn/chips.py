"""Rockchip's chips: their number formats, and the operators that their runtime can run on the CPU."""

from onnxport.errors import OnnxportError, did_you_mean

FORMATS = {
    "rk2118": ("fp16",),
    **dict.fromkeys(("rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rv1126b"), ("fp16", "int8", "int16")),
    **dict.fromkeys(("rv1103", "rv1106"), ("int8", "int16")),
    **dict.fromkeys(("rv1103b", "rv1106b"), ("int8",)),
}
"""Those in which toolkit 2.5.0 builds a convolution. It aborts on most of the others."""
CHIPS = tuple(sorted(FORMATS))
FP16_CHIPS = tuple(chip for chip in CHIPS if "fp16" in FORMATS[chip])
INT8_ONLY_CHIPS = tuple(chip for chip in CHIPS if chip not in FP16_CHIPS)
LITE_CHIPS = ("rk3562", "rk3566", "rk3568", "rk3576", "rk3588", "rv1126b")
"""Those that rknn-toolkit-lite2 runs on. The others have only the zero-copy calls of the C API."""
CORE_COUNTS = {"rk3576": 2, "rk3588": 3}
"""Of the NPU. The other chips have one."""
OLDER_CHIPS = ("rk1806", "rk1808", "rk3399pro", "rv1109", "rv1126")
"""The rv1126b has another NPU than the rv1126."""

# From chapter 4 of Rockchip's "RKNN Compiler Support Operator List", in the spelling of the build log.
CPU_LIST_VERSION = "2.3.2"
_CPU_OPERATORS = frozenset(
    """
    Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose ConvTransposePad
    Cos DataConvert DepthToSpace Div Equal Erf Exp Expand Flatten Floor Gather GatherElements Greater
    GreaterOrEqual GRU InstanceNormalization LayerNormalization Less LessOrEqual Log LogSoftmax
    LpNormalization MatMul Max MaxPool MaxRoiPool MaxUnpool Min Mod Mul Not OneHot Pad PassThrough Pow
    ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum Reorg Reshape ReshapeTranspose Resize ReverseSequence
    RoiAlign Round ScatterND Sigmoid Sin Slice Softmax SoftmaxMask SpaceToDepth Split Sqrt Squeeze Sub Tanh
    Tile TopK Transpose TransposeReshape Upsample Where exDataConvert exGelu exGlu exGRU exHardSwish
    exLayerNorm exLRN exMeanVarianceNormalization exMish exNorm exProposal exRMSNorm exSoftmax13 exSwish
    exSwooshL exSwooshR exWindow
    """.split()  # noqa: SIM905
)
_SMALL_CHIP_CPU_OPERATORS = frozenset(
    "Concat DataConvert Div exLayerNorm Exp Gather ReduceL2 ReduceMax Reshape ScatterND Softmax".split()  # noqa: SIM905
)


def runtime_library(chip: str) -> str:
    """Return the name of the board's runtime library, without "lib" and ".so"."""
    return "rknnmrt" if chip in INT8_ONLY_CHIPS else "rknnrt"


def runtime_advice(chip: str, toolkit_version: str) -> str:
    return (
        f"The board needs lib{runtime_library(chip)}.so {toolkit_version} or newer. pip does not update it: "
        "copy it from rknpu2/runtime in Rockchip's rknn-toolkit2."
    )


def cpu_operators(chip: str) -> frozenset[str]:
    """Return the operators that the chip's runtime can run on the CPU."""
    if chip == "rk2118":
        return frozenset()
    return _SMALL_CHIP_CPU_OPERATORS if chip in INT8_ONLY_CHIPS else _CPU_OPERATORS


def find_chip(chip: str | None) -> str:
    """Return the chip that --chip names. Raises unless it is one chip that rknn-toolkit2 knows."""
    if chip is None:
        raise OnnxportError("--to rknn needs --chip.", f"Choose one of: {', '.join(CHIPS)}")
    if "," in chip:
        raise OnnxportError(
            f"--chip {chip}: an export is for one chip.", "Name one. `onnxport check` compares several."
        )
    if chip in OLDER_CHIPS:
        raise OnnxportError(
            f"--chip {chip}: that chip has an older NPU, which cannot load the files of rknn-toolkit2.",
            "It needs Rockchip's older rknn-toolkit (version 1), which onnxport does not drive. "
            "Export with --to onnx, and convert that file with it.",
        )
    if chip not in CHIPS:
        raise OnnxportError(
            f"--chip {chip}: rknn-toolkit2 knows no such chip.",
            did_you_mean(chip, CHIPS, f"It knows: {', '.join(CHIPS)}"),
        )
    return chip


def require_format(chip: str, number_format: str) -> None:
    if number_format in FORMATS[chip]:
        return
    if "int8" not in FORMATS[chip]:
        raise OnnxportError(f"The {chip} has no {number_format}: it runs only fp16 models.", "Use --precision fp16.")
    raise OnnxportError(
        f"The {chip} has no {number_format}: it runs only {' and '.join(FORMATS[chip])} models.",
        "Use --precision int8. An export also needs real inputs in --samples.",
    )
