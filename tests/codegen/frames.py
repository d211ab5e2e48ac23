"""Frames in a camera's formats, and the program in drivers/frames.c that converts them."""

import subprocess

import numpy as np

from onnxport.codegen.c.library import PROGRAM
from programs import DRIVERS

FORMATS = {name: at + 1 for at, name in enumerate(["NV12", "NV21", "I420", "YUYV", "RGB", "BGR", "RGBA", "GREY"])}
COLORS = {name: at + 1 for at, name in enumerate(["BT601_LIMITED", "BT601_FULL", "BT709_LIMITED", "BT709_FULL"])}


def build_driver(folder, flags, compiler="cc"):
    steps = [f"steps/{name}.c" for name in ("frames", "frame_rows", "image", "arrays")]
    sources = [DRIVERS / "frames.c", *(PROGRAM / name for name in (*steps, "tensor.c", "workspace.c"))]
    options = ["-std=c99", "-Wall", "-Wextra", "-ffp-contract=off", f"-I{PROGRAM}", *flags.split()]
    subprocess.run([compiler, *options, *sources, "-lm", "-o", folder / "frames"], check=True)
    return [folder / "frames"]


def to_rgb(driver, rows, form, color, width, height):
    arguments = [FORMATS[form], COLORS[color], width, height, rows.shape[1]]
    command = [*driver, "convert", *map(str, arguments)]
    done = subprocess.run(command, input=rows.tobytes(), capture_output=True, check=True)
    return np.frombuffer(done.stdout, np.uint8).reshape(height, width, 3)


def rgb_to_yuv_matrix(color):
    """The matrix and the offsets of ITU-R BT.601 or BT.709, in the direction in which they are defined."""
    red, blue = (0.299, 0.114) if "601" in color else (0.2126, 0.0722)
    luma = np.array([red, 1 - red - blue, blue])
    matrix = np.array([luma, (np.eye(3)[2] - luma) / (2 - 2 * blue), (np.eye(3)[0] - luma) / (2 - 2 * red)])
    if "FULL" in color:
        return matrix, np.array([0, 128, 128])
    return matrix * np.array([[219], [224], [224]]) / 255, np.array([16, 128, 128])


def nv12_rows(luma, chroma, stride):
    """`chroma` is [height / 2, width / 2, 2]. The padding is not black, so it would show."""
    rows = np.concatenate([luma, chroma.reshape(len(chroma), -1)]).astype(np.uint8)
    return np.pad(rows, [(0, 0), (0, stride - luma.shape[1])], constant_values=201)


def as_nv12(rgb, color, stride):
    matrix, offsets = rgb_to_yuv_matrix(color)
    yuv = rgb @ matrix.T + offsets
    chroma = yuv[..., 1:].reshape(len(yuv) // 2, 2, -1, 2, 2).mean((1, 3))
    return nv12_rows(np.rint(yuv[..., 0]), np.rint(chroma).clip(0, 255), stride)
