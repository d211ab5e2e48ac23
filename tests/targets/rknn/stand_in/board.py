"""What the stand-in libraries replay: tensors, and the NPU's layouts of them, worked out in NumPy."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from programs import STRICT, make, make_with_driver

HERE = Path(__file__).parent
FORMATS, TYPES = ["UNDEFINED", "NCHW", "NHWC", "NC1HWC2"], ["int8", "uint8", "int16", "float16", "float32"]
PADDING = 99


@dataclass
class Form:
    """How the NPU holds one tensor. `shape` is that of the ONNX file."""

    shape: tuple
    layout: str
    dtype: str = "int8"
    scale: float = 0
    zero_point: int = 0
    spare_columns: int = 0

    def codes(self, values):
        return (np.rint(values / np.float32(self.scale)) + self.zero_point if self.scale else values).astype(self.dtype)

    def packed(self, codes, padding=PADDING):
        if self.layout == "UNDEFINED":
            return codes
        codes = codes.reshape(*codes.shape, *[1] * (4 - codes.ndim))
        spare_channels = -codes.shape[1] % 16 * (self.layout == "NC1HWC2")
        codes = np.pad(codes, [(0, 0), (0, spare_channels), (0, 0), (0, self.spare_columns)], constant_values=padding)
        if self.layout == "NHWC":
            return codes.transpose(0, 2, 3, 1)
        return codes.reshape(len(codes), -1, 16, *codes.shape[2:]).transpose(0, 1, 3, 4, 2)

    def attributes(self, layout, dims, width, size):
        is_dfp = self.dtype == "int16"
        quantised = [
            bool(self.scale) + is_dfp,
            self.zero_point,
            *((int(-np.log2(self.scale)), 0) if is_dfp else (0, self.scale)),
        ]
        fields = [FORMATS.index(layout), TYPES.index(self.dtype), *quantised, np.prod(self.shape), width, size]
        return " ".join(map(str, [*fields, len(dims), *dims]))

    def plain(self, is_input):
        if len(self.shape) == 4 and is_input:
            return self.attributes("NHWC", [self.shape[axis] for axis in (0, 2, 3, 1)], 0, 0)
        return self.attributes("NCHW" if len(self.shape) == 4 else "UNDEFINED", self.shape, 0, 0)

    def native(self):
        packed = self.packed(np.zeros(self.shape, self.dtype))
        dims, width = [*packed.shape], 0
        if self.spare_columns:
            width, dims[-2] = dims[-2], dims[-2] - self.spare_columns
        return self.attributes(self.layout, dims, width, packed.nbytes)


def form_of(outputs):
    """The simulator gives int8 outputs as floats, which lie on the grid of their scale."""
    levels = np.unique(outputs).astype(np.float64)
    scale = np.ptp(levels) / np.rint(np.ptp(levels) / np.diff(levels).min())
    form = Form(outputs[0].shape, "NC1HWC2", scale=scale, zero_point=-128 - round(levels[0] / scale))
    np.testing.assert_allclose((form.codes(levels).astype(int) - form.zero_point) * scale, levels, atol=1e-4)
    return form


def write_replay(folder, inputs, outputs, runs):
    """`runs` has the float outputs of each call."""
    folder.mkdir()
    (folder / "counts").write_text(f"{len(inputs)} {len(outputs)}")
    for side, forms in enumerate((inputs, outputs)):
        for at, form in enumerate(forms):
            (folder / f"query{1 + side}.{at}").write_text(form.plain(is_input=side == 0))
            (folder / f"query{3 + side}.{at}").write_text(form.native())
    for number, run in enumerate(runs):
        for at, (form, values) in enumerate(zip(outputs, run, strict=True)):
            arrays = {
                "float": np.float32(values),
                "plain": form.codes(values),
                "native": form.packed(form.codes(values)),
            }
            for name, array in arrays.items():
                array.tofile(folder / f"run{number}.{name}{at}")
    return folder


def build(program, library, *, small_chip, with_driver=False):
    """Against the stand-in, laid out as Rockchip's folder is."""
    (program / "rknn").mkdir()
    (program / "rknn/include").symlink_to(HERE)
    compiler = ["cc", "-std=c99", "-Wall", "-Wextra", *STRICT.split(), *["-DSMALL_CHIP"] * small_chip]
    subprocess.run([*compiler, "-c", HERE / "rknn_api.c"], cwd=program, check=True)
    subprocess.run(["ar", "rcs", f"lib{library}.a", "rknn_api.o"], cwd=program, check=True)
    if with_driver:
        return make_with_driver(program, "RKNN=rknn", "RKNN_LIB=.")
    make(program, "run", "RKNN=rknn", "RKNN_LIB=.")
    return program
