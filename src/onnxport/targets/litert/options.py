"""The options of the LiteRT target."""

from typing import Annotated, Literal

from onnxport.options.declare import EXPORT_ONLY, AnyCase
from onnxport.options.targets import WRITING, ChipOptions, RewriteOptions, ToolkitOptions
from onnxport.precision import Precision

IoType = Literal["float32", "int8", "uint8"]
_MACS_PER_CYCLE = {"u55": (32, 64, 128, 256), "u65": (256, 512), "u85": (128, 256, 512, 1024, 2048)}


class LitertOptions(RewriteOptions, ChipOptions, ToolkitOptions):
    precisions = (Precision.FP32, Precision.FP16, Precision.INT8)
    chips = tuple(f"ethos-{family}-{size}" for family, sizes in _MACS_PER_CYCLE.items() for size in sizes)

    io_type: Annotated[
        IoType | None,
        AnyCase,
        WRITING.flag("The type of an int8 build's inputs and outputs. Default: float32, and int8 with --chip."),
        EXPORT_ONLY,
    ] = None
