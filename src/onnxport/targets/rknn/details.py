"""How a .rknn is built: the toolkit's settings, the quantisation schemes, and the ports that the device has.

`Details` holds this in the manifest's `target`, so that a stored bundle can be built again.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, JsonValue, TypeAdapter, field_validator

from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.formats.yaml_files import parse_yaml
from onnxport.processing import Array, Cast, Layout, Normalize
from onnxport.processing.base import optional
from onnxport.program.ports import Input, Interface
from onnxport.targets.rknn.build_log import CompilerError, Layer

Method = Literal["plain", "proposal", "auto"]
_CHANGES_THE_PORTS = "It changes the inputs or outputs in a way that the manifest cannot describe, so leave it out."
_RESERVED = {
    "target_platform": "Use --chip.",
    "mean_values": "Use --mean.",
    "std_values": "Use --std.",
    "quant_img_RGB2BGR": "Use --channel-order.",
    "dynamic_input": "Export once for each size, with --shape.",
    "inputs_yuv_fmt": _CHANGES_THE_PORTS,
    "remove_reshape": _CHANGES_THE_PORTS,
    "remove_weight": "The file would not run by itself, and the simulator would not show that. Leave it out.",
    "compiler_control_file": "That file would not be in the bundle, so leave it out.",
}


def onnx_file(rknn: str) -> str:
    """Return the name of the ONNX file that a .rknn is built from."""
    return f"{rknn.removesuffix('.rknn')}.onnx"


def qdq_file(rknn: str) -> str:
    """Return the name of the QDQ file that a .rknn is built from, where onnxport's quantiser made the scales."""
    return f"{rknn.removesuffix('.rknn')}.qdq.onnx"


def calibration_file(rknn: str) -> str:
    return f"{rknn.removesuffix('.rknn')}.calibration.npz"


def refuse_reserved(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the toolkit settings. Raises for one that a user may not set."""
    if reserved := sorted(settings.keys() & _RESERVED.keys()):
        raise OnnxportError(f"--toolkit-option {reserved[0]} cannot be set.", _RESERVED[reserved[0]])
    return settings


class Details(BaseModel):
    chip: str
    mean_values: list[list[float] | None] | None = optional()
    std_values: list[list[float] | None] | None = optional()
    layers: int = 0
    cpu_operators: list[Layer] = []
    compiler_errors: list[CompilerError] = optional([])
    calibration: str | None = optional()
    """The file that holds the samples, if the toolkit calibrated the build."""
    qdq: str | None = optional()
    """The file that holds the scales and the integer weights, if onnxport's quantiser made them."""
    qdq_rules_off: list[str] = optional([])
    """The toolkit's rewrite rules that the QDQ file was built without."""
    qdq_optimization_level: int | None = optional()
    float_layers: list[Layer] = optional([])
    """Those of a quantised build that the compiler built in a float format."""
    source_scales: bool = optional(False)
    """Whether the source was quantised already, so that nothing was calibrated."""
    toolkit_options: dict[str, Any] = optional({})
    disabled_rules: list[str] = optional([])
    """The toolkit's rewrite rules that raised an error, and that the build went without."""

    _only_settings_for_users = field_validator("toolkit_options")(refuse_reserved)

    @property
    def is_quantized(self) -> bool:
        return bool(self.calibration or self.qdq or self.source_scales)

    def config(self) -> dict[str, Any]:
        """Return the arguments of the toolkit's `config`."""
        normalization = self.model_dump(include={"mean_values", "std_values"})
        config = {**self.toolkit_options, "target_platform": self.chip, **normalization}
        if self.qdq_optimization_level is not None:
            config.setdefault("optimization_level", self.qdq_optimization_level)
        if self.qdq_rules_off:
            config["disable_rules"] = list(dict.fromkeys([*(config.get("disable_rules") or []), *self.qdq_rules_off]))
        return config


@dataclass(frozen=True)
class Quantizer:
    """How the toolkit is called for a scheme that it calibrates itself."""

    method: Method = "plain"
    settings: Mapping[str, Any] = field(default_factory=dict)
    mixed: bool = False
    on_request: bool = False
    max_samples: int | None = None
    formats: tuple[str, ...] = ("int8",)
    """The number formats that the chip must have."""


QUANTIZERS = {
    "int8-toolkit": Quantizer(),
    "hybrid-proposal": Quantizer("proposal", mixed=True, formats=("int8", "fp16")),
    # It takes about four seconds for each sample, on a small model.
    "int8-mmse": Quantizer(settings={"quantized_algorithm": "mmse"}, on_request=True, max_samples=20),
    **{
        f"auto-hybrid-{threshold}": Quantizer(
            "auto", {"auto_hybrid_cos_thresh": threshold}, mixed=True, on_request=True, formats=("int8", "fp16")
        )
        for threshold in (0.99, 0.999, 0.9995)
    },
    "int16": Quantizer(settings={"quantized_dtype": "w16a16i_dfp"}, mixed=True, formats=("int16",)),
}
"""From the smallest to the safest. Stored bundles are built again by these names, so an entry never changes."""


def stored_quantizer(scheme: str) -> Quantizer | None:
    """Return how the toolkit calibrated a stored bundle. Released manifests call its plain calibration `int8`."""
    return QUANTIZERS.get("int8-toolkit" if scheme == "int8" else scheme)


def toolkit_settings(given: Mapping[str, str]) -> dict[str, Any]:
    """Parse the values of --toolkit-option.

    Values are written as in Python: 2, True, 'mmse' or ['rule']. Quotes may be left out.
    """
    settings: dict[str, Any] = {}
    for key, text in given.items():
        try:
            value = None if text.strip() == "None" else parse_yaml(text)
            settings[key.strip()] = TypeAdapter(JsonValue).validate_python(value)
        except ValueError:
            raise OnnxportError(
                f"--toolkit-option {key}={text}: the value cannot be read.",
                "Write it as in Python, with names in quotes, such as \"op_target={'111': 'cpu'}\".",
            ) from None
    if isinstance(rules := settings.get("disable_rules"), str):
        settings["disable_rules"] = rules.replace(",", " ").split()
    return refuse_reserved(settings)


def noise_dataset(model: Model) -> list[list[Array]]:
    """Return one random sample for a trial build in int8.

    Whether it builds, where layers run and their cost do not depend on the samples.
    """
    random = np.random.default_rng(0)
    ports = device_interface(model.interface()).inputs
    shapes = [[size for size in port.shape or [] if isinstance(size, int)] for port in ports]
    return [[np.asarray(random.random(shape), port.dtype) for port, shape in zip(ports, shapes, strict=True)]]


def normalization_config(device: Interface) -> dict[str, Any]:
    """Return the toolkit's settings for the mean and std that the device applies."""
    steps = [next((step for step in port.absorbed if isinstance(step, Normalize)), None) for port in device.inputs]
    if not any(steps):
        return {}
    return {
        "mean_values": [step.mean if step else None for step in steps],
        "std_values": [step.std if step else None for step in steps],
    }


def device_interface(onnx: Interface) -> Interface:
    """Return the ports of an ONNX graph as its .rknn has them. Inputs are NHWC, and the device normalises pixels."""
    outputs = [
        port.model_copy(update={"dtype": "float32"}) if (port.dtype or "").startswith("float") else port
        for port in onnx.outputs
    ]
    return Interface(
        inputs=[_device_input(port) for port in onnx.inputs], outputs=outputs, postprocess=onnx.postprocess
    )


def _device_input(port: Input) -> Input:
    if port.shape is None or len(port.shape) != 4:
        return port
    device = port.model_copy(update={"shape": [port.shape[i] for i in (0, 2, 3, 1)], "layout": "NHWC"})
    on_pixels = list(takewhile(lambda step: step.keeps_pixels, port.preprocess))
    rest = port.preprocess[len(on_pixels) :]
    # The file takes the last steps or none: any other step stays in preprocessing, as must all that come before it.
    if (
        port.kind == "image"
        and all(isinstance(step, Normalize | Layout | Cast) for step in rest)
        and sum(isinstance(step, Normalize) for step in rest) < 2
    ):
        device.dtype, device.preprocess, device.absorbed = "uint8", on_pixels, rest
    elif port.kind != "image" and port.preprocess[-1:] == [Layout(layout="NCHW")]:
        device.preprocess = port.preprocess[:-1]
    else:
        device.preprocess = [*port.preprocess, Layout(layout="NHWC")]
    return device
