"""Large files: cutting, simplifying and editing metadata, beside the best peer for each job."""

import shutil
from pathlib import Path

from benchmarks.harness import LIMIT_HEADINGS, beside_the_limit, measure, onnxport, peer, table
from benchmarks.models import wide

_ONNX_IR_CUT = """
import sys, onnx_ir as ir, onnx_ir.passes.common as common
model = ir.load(sys.argv[1])
common.ShapeInferencePass()(model)
model.graph = ir.convenience.extract(model.graph, ["x"], ["t212"])
ir.save(model, sys.argv[2])
"""
_ONNXSCRIPT = """
import sys, onnx_ir as ir, onnxscript.optimizer
ir.save(onnxscript.optimizer.optimize(ir.load(sys.argv[1])), sys.argv[2])
"""
_ONNX_META = """
import sys, onnx
model = onnx.load(sys.argv[1])
onnx.helper.set_model_props(model, {"key": "new"})
onnx.save(model, sys.argv[1])
"""


def run(folder: Path) -> str:
    model, out, theirs = wide(folder / "wide.onnx", 72), folder / "out", folder / "theirs.onnx"

    def clean() -> None:
        shutil.rmtree(out, ignore_errors=True)
        theirs.unlink(missing_ok=True)

    export = onnxport("export", model, "--to", "onnx", "-o", out)
    jobs = {
        "Cut": (
            [*export, "--no-verify", "--no-simplify", "--outputs", "t212"],
            {
                "Polygraphy": peer("polygraphy", "surgeon", "extract", model, "--outputs", "t212:auto", "-o", theirs),
                "onnx-ir": peer("python", "-c", _ONNX_IR_CUT, model, theirs),
            },
        ),
        "Simplify": ([*export, "--no-verify"], {"onnxscript": peer("python", "-c", _ONNXSCRIPT, model, theirs)}),
        "Replace a metadata key": (
            onnxport("meta", model, "--set", "key=new"),
            {"onnx": peer("python", "-c", _ONNX_META, model)},
        ),
        "`--help`": (onnxport("--help"), {"Polygraphy": peer("polygraphy", "--help")}),
    }
    rows, limit = [], beside_the_limit("Cut", jobs["Cut"][0], model, out)
    for job, (command, peers) in jobs.items():
        ours = measure(command, before=clean)
        name, best = min(
            ((name, measure(each, before=clean)) for name, each in peers.items()), key=lambda p: p[1].seconds
        )
        rows.append([job, ours, f"{name}: {best}", f"{ours.seconds / best.seconds:.2f}"])
    checked = [["1.2 GB, weights inline", measure(export, 1, clean), _allowance(model)]]
    model.unlink()
    huge = wide(folder / "huge.onnx", 180)
    export = onnxport("export", huge, "--to", "onnx", "-o", out)
    checked.append(
        ["3.0 GB, weights in one file", measure(export, 1, clean), _allowance(huge.with_suffix(".onnx.data"))]
    )
    return f"""## Large ONNX files

A 1.2 GB model of 216 nodes, with `--no-verify`.

{table(["Job", "onnxport", "Fastest peer", "Time ratio"], rows)}

An export must hash and copy the weights. Its ratio to that limit is `(onnxport - start-up) / max(SHA-256, cp)`.
Start-up is the export of a tiny model. onnxport does not `sync`.

{table(LIMIT_HEADINGS, limit)}

Simplified and verified, one run each:

{table(["Model", "onnxport", "1.5 times the model plus 500 MiB"], checked)}"""


def _allowance(weights: Path) -> str:
    return f"{1.5 * weights.stat().st_size / 2**20 + 500:,.0f} MiB"
