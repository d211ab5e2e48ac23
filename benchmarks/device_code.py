"""YOLOv8's steps after the model, from int8 outputs to boxes: the generated C against the same steps in NumPy."""

import os
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

import onnxport
from benchmarks.harness import table
from onnxport.data.image import read_image
from onnxport.inference.project import write_project
from onnxport.program.answers import answer_of

_PHOTOS, _REPEATS = 16, 21
# The program's own bundle.c, with stored int8 outputs in place of the runtime. The clock starts when they are returned.
_MAIN = """
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "files.h"
#include "model.h"
static Tensor stored[MOST_PORTS];
static struct timespec start, end;
static void begin(Workspace *work, void *state, const Stage *stage, const char *path) {}
static void replay(Workspace *work, void *state, const Stage *stage, const Tensor *inputs, Tensor *outputs) {
    for (size_t i = 0; i < stage->output_count; i++) outputs[i] = stored[i];
    clock_gettime(CLOCK_MONOTONIC, &start);
}
int main(int count, char **arguments) {
    static const Runtime runtime = {1, begin, replay, NULL};
    Workspace files = {0};
    Model model;
    Tensor picture = read_npy(&files, "picture.npy"), boxes, scales = read_npy(&files, "scales.npy");
    for (size_t i = 0; i < STAGES[0].output_count; i++) {
        stored[i] = read_npy(&files, path_of(&files, "output%zu.npy", i));
        stored[i].scale = tensor_get(&scales, 2 * i);
        stored[i].zero_point = tensor_get(&scales, 2 * i + 1);
    }
    if (!model_open(&model, ".", (const Runtime *[]){&runtime})) return 1;
    for (int left = atoi(arguments[1]); left--;) {
        if (!model_run(&model, &picture, &boxes)) return 1;
        clock_gettime(CLOCK_MONOTONIC, &end);
        printf("%f\\n", (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
    }
    write_npy(&files, "boxes.npy", boxes);
    return 0;
}
"""


def quantized(values: np.ndarray) -> tuple[np.ndarray, np.float32, int]:
    scale = np.float32(np.ptp(values) / 255)
    zero_point = -128 - round(float(values.min() / scale))
    return (np.rint(values / scale) + zero_point).clip(-128, 127).astype(np.int8), scale, zero_point


def compare(bundle, pixels: np.ndarray, program: Path) -> tuple[float, float, int]:
    """Milliseconds in NumPy and in C, and the number of boxes."""
    ends, times = bundle.manifest.program.interface, []
    outputs = {name: quantized(values) for name, values in bundle.run(pixels).outputs.items()}
    for _ in range(_REPEATS):
        start = time.perf_counter()
        floats = {name: (codes.astype(np.float32) - zero) * scale for name, (codes, scale, zero) in outputs.items()}
        expected = answer_of(floats, ends, {ends.inputs[0].key: pixels[None]})
        times.append(1e3 * (time.perf_counter() - start))
    np.save(program / "picture.npy", pixels[None])
    np.save(program / "scales.npy", np.float64([each[1:] for each in outputs.values()]))
    for at, (codes, _, _) in enumerate(outputs.values()):
        np.save(program / f"output{at}.npy", codes)
    printed = subprocess.run(["./run_selftest", str(_REPEATS)], cwd=program, capture_output=True, check=True).stdout
    np.testing.assert_allclose(np.load(program / "boxes.npy"), expected, atol=1e-3)
    return statistics.median(times), statistics.median(map(float, printed.split())), len(expected)


def row(data: Path, threshold: float, folder: Path) -> list[str]:
    options = {"task": "detection", "precision": "fp16", "score_threshold": threshold, "verify": False}
    made = onnxport.export(data / "models/yolov8n.onnx", to="onnx", out=folder / f"bundle{threshold}", **options)
    write_project(made.path, "c", program := folder / f"program{threshold}")
    (program / "selftest.c").write_text(_MAIN)
    subprocess.run(["make", "-s", "run_selftest", "CPPFLAGS=-w"], cwd=program, check=True)
    with onnxport.load(made.path) as bundle:
        photos = sorted((data / "coco/images").iterdir())[:_PHOTOS]
        numpy, c, boxes = np.mean([compare(bundle, read_image(photo), program) for photo in photos], 0)
    return [f"{threshold:g}", f"{boxes:.0f}", f"{numpy:.1f} ms", f"{c:.2f} ms", f"{numpy / c:.0f}x"]


def run(folder: Path) -> str:
    rows = [row(Path(os.environ["ONNXPORT_TEST_DATA"]), threshold, folder) for threshold in (0.25, 0.001)]
    return f"""## YOLOv8's decoding in C

From YOLOv8n's int8 outputs at 640x640 to boxes, NMS included. The C of `onnxport code` gives the same boxes as NumPy,
but skips cells below the threshold. Median of {_REPEATS} runs in one process, averaged over {_PHOTOS} COCO photos.

{table(["Score threshold", "Boxes", "NumPy", "C", "C is faster by"], rows)}"""
