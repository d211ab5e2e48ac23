"""Fixing the dynamic dimensions of a model's inputs."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError, nearest_names
from onnxport.options.dense import UNNAMED
from onnxport.passes.shapes import infer_shapes
from onnxport.program.images import image_axes, image_layout
from onnxport.program.ports import Dimension, Input, shape_text


def fix_shapes(model: Model, requested: Mapping[str, list[int]], job: Job) -> str | None:
    """Give the inputs the shapes of `--shape`. For a target that needs static shapes, a dynamic batch becomes 1."""
    ports = {port.name: port for port in model.interface().inputs}
    shapes = {name: None if port.shape is None else list(port.shape) for name, port in ports.items()}
    for name, sizes in requested.items():
        port = _port_for(name, ports)
        shapes[port.name] = _requested(port, sizes)
    _share_named_sizes(ports, shapes)
    if job.constraints.static_shapes:
        for shape in shapes.values():
            if shape and len(shape) > 1 and not isinstance(shape[0], int):
                shape[0] = 1
                _share_named_sizes(ports, shapes)
        _require_static(shapes, job.constraints.target)

    changes = []
    for value in model.onnx.graph.inputs:
        old, new = ports[str(value.name)].shape, shapes[str(value.name)]
        if new is not None and new != old:
            value.shape = ir.Shape(new)
            changes.append(f"{value.name}: {shape_text(old)} to {shape_text(new)}")
    if changes:
        infer_shapes(model.onnx)
    return "; ".join(changes) or None


def _port_for(name: str, ports: dict[str, Input]) -> Input:
    if name in ports:
        return ports[name]
    if name != UNNAMED:
        raise OnnxportError(f"--shape {name}=...: the model has no such input.", nearest_names(name, ports))
    if len(ports) != 1:
        raise OnnxportError(
            f"--shape needs a name, because the model has {len(ports)} inputs: {', '.join(ports)}.",
            "Write it as --shape NAME=1x3x112x112.",
        )
    return next(iter(ports.values()))


def _requested(port: Input, sizes: list[int]) -> list[Dimension]:
    """Return the port's shape with the sizes of --shape. Two sizes for an image are its height and width."""
    wanted: list[Dimension] = list(sizes)
    if port.shape is None:
        return wanted
    if len(sizes) == 2 and len(port.shape) == 4:
        wanted = list(port.shape)
        height, width, _ = image_axes(image_layout(port))
        wanted[height], wanted[width] = sizes
    if len(wanted) != len(port.shape) or any(
        isinstance(old, int) and old != new for old, new in zip(port.shape, wanted, strict=True)
    ):
        raise OnnxportError(
            f"--shape {'x'.join(map(str, sizes))} does not fit input {port.name!r}, {shape_text(port.shape)}.",
            "Only dynamic dimensions can be fixed. For another size, export the model again from its framework.",
        )
    return wanted


def _share_named_sizes(ports: dict[str, Input], shapes: dict[str, list[Dimension] | None]) -> None:
    """A size that was fixed on one input is fixed wherever it has the same name."""
    fixed = {
        old: new
        for name, port in ports.items()
        for old, new in zip(port.shape or [], shapes[name] or [], strict=False)
        if isinstance(old, str) and old != "?" and isinstance(new, int)
    }
    for shape in shapes.values():
        for axis, size in enumerate(shape or []):
            if shape and isinstance(size, str):
                shape[axis] = fixed.get(size, size)


def _require_static(shapes: dict[str, list[Dimension] | None], target: str) -> None:
    for name, shape in shapes.items():
        if shape is None or not all(isinstance(size, int) for size in shape):
            raise OnnxportError(
                f"{target} needs fixed sizes, and input {name!r} has {shape_text(shape)}.", _how_to_fix(name, shape)
            )


def _how_to_fix(name: str, shape: list[Dimension] | None) -> str:
    if shape is None or len(shape) == 4:
        example = "x".join(str(size if isinstance(size, int) else 224) for size in shape or [1, 3, None, None])
        return f"Fix them, for example with --shape {name}={example}"
    example = "x".join(str(size if isinstance(size, int) else "N") for size in shape)
    return (
        f"Fix them with --shape {name}={example}, where N is the size that you need. "
        "If the model takes audio chunk by chunk, give it a recording with --samples instead."
    )
