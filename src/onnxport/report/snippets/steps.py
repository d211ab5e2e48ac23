"""Each host step in NumPy and OpenCV."""

from collections.abc import Iterable, Sequence
from typing import assert_never

from onnxport.core.steps import Cast, ChannelOrder, HostStep, L2Normalize, Layout, Normalize, Reshape, Resize
from onnxport.core.steps.points import SwapMapAxes, Voxelize
from onnxport.core.steps.segmentation import Argmax, ResizeLogits, Threshold
from onnxport.report.snippets.script import Script, literal

_STRETCH = '''def stretch(old, new):
    """The matrix of a linear resize with align_corners=True, which OpenCV lacks."""
    return np.float32([np.interp(np.linspace(0, old - 1, new), range(old), row) for row in np.eye(old)])'''

_VOXELIZE = '''def voxelize(points):
    """Each voxel's mean point, and its cell as z, y, x. The first points and the first voxels are kept."""
    low, size = np.float32({low}), np.float32({size})
    cells = np.floor((points[:, :3] - low) / size)[:, ::-1]
    inside = ((cells >= 0) & (cells < {grid})).all(1) & np.isfinite(points[:, :{columns}]).all(1)
    voxels = {{}}
    for cell, point in zip(cells[inside].tolist(), points[inside, :{step.channels}].tolist()):
        voxels.setdefault(tuple(cell), []).append(point)
    kept = list(voxels)[:{step.max_voxels}]
    return np.float32([np.mean(voxels[cell][:{step.max_points}], 0) for cell in kept]), np.int32(kept)'''


def add_steps(script: Script, name: str, steps: Iterable[HostStep], start: str = "") -> None:
    """Leave in the variable `name` what the steps make of the variable `start`, which is by default itself."""
    value = start or name
    for step in steps:
        if isinstance(step, Voxelize) and step.take == "features":
            value = "means"
        elif code := _expression(script, step, value):
            script.add(f"{name} = {code}")
            value = name
    if value != name:
        script.add(f"{name} = {value}")


def add_voxels(script: Script, step: Voxelize, points: str) -> None:
    """What the `voxelize` steps of all inputs then share."""
    low, size, grid = list(step.range[:3]), list(step.voxel_size), list(step.grid)
    script.define(_VOXELIZE.format(low=low, size=size, grid=grid, columns=max(step.channels, 3), step=step))
    script.add(f"means, cells = voxelize({points})")


def _expression(script: Script, step: HostStep, x: str) -> str | None:
    match step:
        case Resize():
            return f"cv2.resize({x}[0], ({step.width}, {step.height}))[None]  # width, height"
        case ChannelOrder():
            grey = f"np.rint({x} @ [0.299, 0.587, 0.114]).astype(np.uint8)[..., None]  # grey"
            return {"rgb": None, "bgr": f"{x}[..., ::-1]  # BGR", "grey": grey}[step.order]
        case Normalize():
            return f"(({x} - {_numbers(step.mean)}) / {_numbers(step.std)}).astype(np.float32)"
        case Layout():
            return f"{x}.transpose({'0, 3, 1, 2' if step.layout == 'NCHW' else '0, 2, 3, 1'})  # {step.layout}"
        case Cast():
            return f"{x}.astype({literal(step.dtype)})"
        case Reshape():
            return f"{x}.reshape({step.shape})"
        case L2Normalize():
            return _unit_length(step, x)
        case Voxelize():
            cells = "cells" if step.order == "zyx" else "cells[:, ::-1]"
            return f"np.pad({cells}, ((0, 0), (1, 0)))  # batch, {', '.join(step.order)}"
        case SwapMapAxes():
            return f"{x}.swapaxes(-1, -2)"
        case ResizeLogits():
            return _resized_logits(script, step, x)
        case Argmax():
            return f"{x}.argmax({step.axis})"
        case Threshold():
            return f"(1 / (1 + np.exp(-np.float32({x}[:, 0]))) > {step.threshold!r}).astype(np.int64)"
    assert_never(step)


def _numbers(values: Sequence[float]) -> str:
    return repr(values[0]) if len(set(values)) == 1 else repr(list(values))


def _unit_length(step: L2Normalize, x: str) -> str:
    norm = f"np.linalg.norm(np.float32({x}), axis={step.axis}, keepdims=True)"
    divisor = {
        "max": f"np.maximum({norm}, {step.epsilon!r})",
        "add": f"({norm} + {step.epsilon!r})",
        "add_to_square": f"np.sqrt({norm} ** 2 + {step.epsilon!r})",
    }
    return f"{x} / {divisor[step.guard]}" + ("" if step.scale == 1 else f" * {step.scale!r}")


def _resized_logits(script: Script, step: ResizeLogits, x: str) -> str:
    """The script has `height` and `width` wherever a size is open."""
    height, width = step.height or "height", step.width or "width"
    if step.align_corners:
        script.define(_STRETCH)
        return f"stretch({x}.shape[2], {height}).T @ {x} @ stretch({x}.shape[3], {width})"
    return f"np.array([[cv2.resize(plane, ({width}, {height})) for plane in each] for each in np.float32({x})])"
