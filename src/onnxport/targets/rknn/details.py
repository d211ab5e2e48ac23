"""The manifest's `target`, for Rockchip."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, field_validator

from onnxport.processing.base import optional
from onnxport.targets.rknn.build_log import CompilerError, Layer
from onnxport.targets.rknn.settings import refuse_reserved

Method = Literal["plain", "proposal", "auto"]


def onnx_file(rknn: str) -> str:
    """The file that it is built from."""
    return f"{rknn.removesuffix('.rknn')}.onnx"


def calibration_file(rknn: str) -> str:
    return f"{rknn.removesuffix('.rknn')}.calibration.npz"


class Details(BaseModel):
    chip: str
    mean_values: list[list[float] | None] | None = optional()
    std_values: list[list[float] | None] | None = optional()
    layers: int = 0
    cpu_operators: list[Layer] = []
    compiler_errors: list[CompilerError] = optional([])
    calibration: str | None = optional()
    """The file that holds what an int8 build was calibrated on."""
    source_scales: bool = optional(False)
    """Whether the source was quantised already, so that nothing was calibrated."""
    toolkit_options: dict[str, Any] = optional({})
    disabled_rules: list[str] = optional([])
    """The toolkit's rewrite rules that raised an error, and that the build went without."""

    _only_settings_for_users = field_validator("toolkit_options")(refuse_reserved)

    def config(self) -> dict[str, Any]:
        """As the toolkit takes it."""
        normalization = self.model_dump(include={"mean_values", "std_values"})
        return {**self.toolkit_options, "target_platform": self.chip, **normalization}


@dataclass(frozen=True)
class Quantizer:
    """How the toolkit is called for one scheme."""

    method: Method = "plain"
    settings: Mapping[str, Any] = field(default_factory=dict)
    mixed: bool = False
    most_samples: int | None = None
    formats: tuple[str, ...] = ("int8",)
    """Those that the chip must have."""


QUANTIZERS = {
    "int8": Quantizer(),
    "hybrid-proposal": Quantizer("proposal", mixed=True, formats=("int8", "fp16")),
    # It takes about four seconds for each sample, on a small model.
    "int8-mmse": Quantizer(settings={"quantized_algorithm": "mmse"}, most_samples=20),
    **{
        f"auto-hybrid-{at}": Quantizer("auto", {"auto_hybrid_cos_thresh": at}, mixed=True, formats=("int8", "fp16"))
        for at in (0.99, 0.999, 0.9995)
    },
    "int16": Quantizer(settings={"quantized_dtype": "w16a16i_dfp"}, mixed=True, formats=("int16",)),
}
"""From the smallest to the safest. Stored bundles are built again by these names, so an entry never changes."""
