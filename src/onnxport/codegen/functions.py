"""What a program does beside the manifest's processing steps. These follow the rules of a step's function."""

import numpy as np

from onnxport.processing import Array


def require_size(value: Array, axis: int, least: int, most: int | None) -> Array:
    """A runtime takes any size, and outside these bounds it answers wrongly."""
    if not least <= value.shape[axis] <= (most or value.shape[axis]):
        bounds = f"from {least} to {most}" if most else f"at least {least}"
        raise ValueError(f"Axis {axis} of the input is {value.shape[axis]}, and must be {bounds}. Resize the input.")
    return value


def restore_pixels(tensor: Array, mean: list[float], std: list[float], layout: str) -> Array:
    """A stored sample is normalised already, and this device does that itself."""
    pixels = tensor.transpose(0, 2, 3, 1) if layout == "NCHW" else tensor
    return np.asarray(np.rint(pixels * np.array(std) + np.array(mean)).clip(0, 255), np.uint8)
