"""From a camera's NV12 frame to a letterbox: the generated C's one pass against OpenCV's three calls."""

import ctypes
import os
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import table
from onnxport.codegen.c.library import PROGRAM
from onnxport.data.image import read_image
from onnxport.processing.image import letterbox_placement

_FRAMES, _ROUNDS, _PAD, _ROW_PADDING = 8, 25, 114, 128
_CASES = [
    (1920, 1080, 640, "uint8"),
    (1920, 1080, 640, "float32"),
    (1920, 1080, 416, "uint8"),
    (1280, 720, 640, "uint8"),
    (2688, 1520, 640, "uint8"),
    (3840, 2160, 640, "uint8"),
]
# The calls of a generated bundle_run_frame, up to the network.
_SOURCE = """
#include <stdlib.h>
#include "steps/frames.h"
size_t allocations;
void *__real_malloc(size_t), *__real_realloc(void *, size_t);
void *__wrap_malloc(size_t size) { return allocations++, __real_malloc(size); }
void *__wrap_realloc(void *data, size_t size) { return allocations++, __real_realloc(data, size); }
static Workspace work;
void *letterbox(const void *data, int width, int height, int stride, int side, int is_float) {
    onnxport_frame frame = onnxport_frame_of(ONNXPORT_NV12, ONNXPORT_BT601_LIMITED, data, width, height, stride);
    work.used = 0;
    Placement placement = step_letterbox_placement(&work, frame_outline(&work, &frame), side, side, true);
    Tensor levels = frame_levels(&work, ORDER_RGB);
    if (is_float) levels = step_normalize(&work, levels, NUMBERS(0), NUMBERS(255));
    return frame_input(&work, &frame, frame_placement(placement, (Size){side, side}, 114), ORDER_RGB, levels,
                       is_float ? LAYOUT_NCHW : LAYOUT_NHWC, (InputRows){0}).data;
}
"""


def build(folder: Path, name: str, *flags: str) -> ctypes.CDLL:
    """With the flags of a generated Makefile."""
    (folder / "letterbox.c").write_text(_SOURCE)
    steps = [f"steps/{step}.c" for step in ("frames", "frame_rows", "image", "arrays")]
    sources = [folder / "letterbox.c", *(PROGRAM / file for file in (*steps, "tensor.c", "workspace.c"))]
    options = ["-std=c99", "-O3", "-ffp-contract=off", "-shared", "-fPIC", "-Wl,--wrap=malloc,--wrap=realloc", *flags]
    subprocess.run(["cc", *options, f"-I{PROGRAM}", *sources, "-lm", "-o", folder / name], check=True)
    library = ctypes.CDLL(str(folder / name))
    library.letterbox.restype = ctypes.c_void_p
    library.letterbox.argtypes = [ctypes.c_void_p, *[ctypes.c_int] * 5]
    return library


def nv12(photo: Path, width: int, height: int) -> np.ndarray:
    """A view of rows that have padding after them."""
    import cv2

    planes = cv2.cvtColor(cv2.resize(read_image(photo), (width, height)), cv2.COLOR_RGB2YUV_I420)
    frame = np.zeros((height * 3 // 2, width + _ROW_PADDING), np.uint8)[:, :width]
    frame[:height] = planes[:height]
    frame[height:] = planes[height:].reshape(2, -1).T.reshape(height // 2, width)
    return frame


def row(libraries: list[ctypes.CDLL], photos: list[Path], width: int, height: int, side: int, dtype: str) -> list[str]:
    import cv2

    frames, is_float = [nv12(photo, width, height) for photo in photos], dtype == "float32"
    rgb, padded = np.empty((height, width, 3), np.uint8), np.empty((side, side, 3), np.uint8)
    top, left, high, wide = map(int, letterbox_placement(rgb[None], side, side, True))
    resized = np.empty((high, wide, 3), np.uint8)

    def in_opencv(frame: np.ndarray) -> np.ndarray:
        cv2.cvtColor(frame, cv2.COLOR_YUV2RGB_NV12, rgb)
        cv2.resize(rgb, (wide, high), resized)
        sides = (top, side - top - high, left, side - left - wide)
        cv2.copyMakeBorder(resized, *sides, cv2.BORDER_CONSTANT, padded, (_PAD,) * 3)
        return cv2.dnn.blobFromImage(padded, 1 / 255) if is_float else padded

    def in_c(library: ctypes.CDLL):
        return lambda frame: library.letterbox(frame.ctypes.data, width, height, frame.strides[0], side, is_float)

    ways, expected = [in_opencv, *map(in_c, libraries)], in_opencv(frames[0])
    for way in ways[1:]:
        found = np.frombuffer(ctypes.string_at(way(frames[0]), expected.nbytes), dtype).reshape(expected.shape)
        difference = np.abs(np.float32(found) - expected).max() * (255 if is_float else 1)
        assert difference < 2.01, difference
    allocations = ctypes.c_size_t.in_dll(libraries[0], "allocations")
    allocations.value = 0
    times: list[list[float]] = [[] for _ in ways]
    for _ in range(_ROUNDS):
        for way, own in zip(ways, times, strict=True):
            start = time.thread_time()
            for frame in frames:
                way(frame)
            own.append(1e3 * (time.thread_time() - start) / len(frames))
    opencv, ours, plain = map(statistics.median, times)
    figures = [f"{opencv:.2f} ms", f"{ours:.2f} ms", f"{opencv / ours:.1f}x", f"{opencv / plain:.1f}x"]
    return [f"{width}x{height}", f"{side}x{side} {dtype}", *figures, str(allocations.value)]


def run(folder: Path) -> str:
    import cv2

    cv2.setNumThreads(1)
    libraries = [build(folder, "vectors.so"), build(folder, "plain.so", "-DONNXPORT_NO_SIMD")]
    photos = sorted(Path(os.environ["ONNXPORT_TEST_DATA"], "coco/images").iterdir())[:_FRAMES]
    rows = [row(libraries, photos, *case) for case in _CASES]
    headings = ["NV12 frame", "Letterbox", "OpenCV", "One pass", "Faster by", "With `ONNXPORT_NO_SIMD`", "Allocations"]
    return f"""## A camera's frame in C

[The C library](c-library.md) letterboxes an NV12 frame in one pass. OpenCV {cv2.__version__} runs `cvtColor`,
`resize`, `copyMakeBorder` and, for float32, `blobFromImage`. They differ by at most 2 levels of 255. Median CPU time of
{_ROUNDS} rounds over {_FRAMES} frames, on one thread. Allocations are counted after the first frame.

{table(headings, rows)}

1920 to 640 is a lucky size: it needs no interpolation."""
