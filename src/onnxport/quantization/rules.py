"""What a runtime does in an integer build, as data. The quantiser reads this, and knows nothing else of the target."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import onnx_ir as ir

from onnxport.precision import Precision


class Rounding(Enum):
    """Which tensors a runtime rounds. A layer is a convolution or a matrix product with weights."""

    EVERY_TENSOR = auto()
    """As on an NPU."""
    AROUND_LAYERS = auto()
    """The inputs and outputs of layers. What lies between two layers is computed in float."""
    INSIDE_LAYERS = auto()
    """A layer rounds its own copy of its input. All tensors are floats."""


@dataclass(frozen=True)
class QuantizationRules:
    """Activations have one scale for each tensor. Weights are symmetric, with a scale for each output channel."""

    rounding: Rounding
    precision: Precision = Precision.INT8
    activation_type: ir.DataType = ir.DataType.INT8
    symmetric: bool = False
    """Whether the zero point of the activations must be 0."""
    max_weight: int = 127
    """The largest magnitude of an integer weight."""
    scale_for_each_group: bool = False
    """Whether the output channels in each group of a grouped convolution share the scale of their weights."""
    fused: frozenset[str] = frozenset({"Relu", "Clip"})
    """The activation functions that are part of the layer before them, with no rounding in between."""
    single_kernels: frozenset[str] = frozenset()
    """The functions of several nodes with no rounding in between: `SiLU`, `HardSwish`, `Gelu` and `LayerNorm`."""
    separate_readers: bool = False
    """Whether a tensor needs one DequantizeLinear for its integer readers, one for wide ones, and one as an output."""
    rounds_constants: bool = False
    """Whether the constant operands of other operators, such as Mul, must be integers too."""
    fixed_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The operators whose output must have one certain range, with that range."""
    headroom: float = 1
    """Calibrated ranges are widened by this factor. 16 bits can spare one for values that no sample has shown."""
    keeps_scale: frozenset[str] = frozenset()
    """The operators whose output must have the scale of their input, beside those that only move values."""
    channel_multiple: int = 1
    """The runtime works on this many channels at once, so a repair pads the tensors that it adds."""
    channels_at_once: int = 1
    """A convolution with up to this many output channels takes the same cycles as one with fewer."""
    price_of_layers: float = 0.08
    """The share of the error that a repair must remove if it adds layers."""
    price_in_a_mix: float | None = None
    """The same for a mixed build, where a wide layer is the cheaper way to remove that error."""
    takes_scales: bool = True
    """False if the vendor's tool quantises the float graph itself. Repairs must then help without any clipping."""
    wide_format: Precision | None = None
    """What a layer computes in if the QDQ graph leaves it as floats. None where there are no mixed builds."""

    def fixed_range(self, value: ir.Value) -> tuple[float, float] | None:
        """Return the range that the runtime dictates for a tensor, if any."""
        node = value.producer()
        return self.fixed_ranges.get(node.op_type) if node else None

    @property
    def levels(self) -> tuple[int, int]:
        """The lowest and the highest integer of an activation."""
        highest = int(self.activation_type.max)
        return -highest if self.symmetric else int(self.activation_type.min), highest
