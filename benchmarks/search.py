"""How long the search for a number format takes, and how soon a build that cannot work says so."""

import json
import os
import subprocess
import time
from pathlib import Path

import onnx

from benchmarks.harness import ROOT, measure, onnxport, table
from benchmarks.models import resnet18
from onnxport.targets.rknn.environment import toolkit_python

_FIRST_RELEASE = "f870309"
_TARGETS = {"onnx": [], "rknn": ["--chip", "rk3588"]}
_TOOLKIT_ALONE = """
import sys
from rknn.api import RKNN
toolkit = RKNN()
toolkit.config(target_platform="rk3588")
try:
    toolkit.load_onnx(sys.argv[1]) or toolkit.build(do_quantization=False)
except BaseException:
    pass
"""


def searches(model: Path, options: list[object], folder: Path) -> list[list[object]]:
    archive = subprocess.run(["git", "archive", _FIRST_RELEASE, "src"], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    rows = []
    for target, chip in _TARGETS.items():
        command = onnxport("export", model, "--to", target, *chip, "--precision", "auto", "--json", *options)
        then, now = (measure([*prefix, *command], 1) for prefix in (["env", f"PYTHONPATH={folder / 'src'}"], []))
        trials = [json.loads(cost.output)["budget"]["trials"] for cost in (then, now)]
        kept = [next(trial["recipe"] for trial in each if trial["kept"]) for each in trials]
        times = [f"{cost.seconds:.0f} s, {recipe}" for cost, recipe in zip((then, now), kept, strict=True)]
        each_trial = ", ".join("{recipe} {seconds:.0f}".format(**trial) for trial in trials[1])
        rows.append([target, *times, f"{now.seconds / then.seconds:.2f}", each_trial])
    return rows


def failure(model: Path, options: list[object], folder: Path) -> list[str]:
    broken = onnx.load(model)
    broken.graph.node.append(onnx.helper.make_node("Cast", ["logits"], ["levels"], to=onnx.TensorProto.UINT8))
    broken.graph.output.append(onnx.helper.make_tensor_value_info("levels", onnx.TensorProto.UINT8, [1, 1000]))
    onnx.save(broken, path := folder / "broken.onnx")
    start = time.perf_counter()
    subprocess.run([toolkit_python(), "-c", _TOOLKIT_ALONE, path], cwd=folder, capture_output=True, check=False)
    alone, start = time.perf_counter() - start, time.perf_counter()
    command = onnxport("export", path, "--to", "rknn", *_TARGETS["rknn"], *options)
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as export:
        (said,) = (time.perf_counter() - start for line in export.stderr if line.startswith("The build failed"))
    return [f"{each:.1f} s ({each / alone:.2f})" for each in (alone, said, time.perf_counter() - start)]


def run(folder: Path) -> str:
    model, photos = resnet18(folder / "resnet18.onnx"), Path(os.environ["ONNXPORT_TEST_DATA"], "coco/images")
    options = ["--mean", "123.675,116.28,103.53", "--std", "58.395,57.12,57.375", "--samples", photos]
    options += ["-o", folder / "out"]
    headings = ["Target", f"Release {_FIRST_RELEASE}, and its choice", "Now", "Ratio", "Seconds of each trial now"]
    return f"""## The search, and a build that fails

`--precision auto` for ResNet-18 on 128 COCO photos, in one run each. A trial can be stopped only after its build, and
on rknn most of the time is inside the toolkit's builds. On onnx, `int8-keep-1` includes the ranking of the layers, and
the first and the last trial run on every sample.

{table(headings, searches(model, options, folder))}

The same model with a Cast to uint8 at its end, which the toolkit cannot build. In brackets is the ratio to the
toolkit's own time. After saying that the build failed, onnxport builds parts of the graph to find the node.

{table(["The toolkit alone", "We say that it failed", "We name the node"], [failure(model, options, folder)])}
"""
