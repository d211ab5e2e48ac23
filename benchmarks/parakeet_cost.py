"""What an export of nvidia/parakeet-tdt-0.6b-v3 costs, with and without its checks."""

import os
import shutil
from pathlib import Path

from benchmarks.harness import LIMIT_HEADINGS, beside_the_limit, measure, onnxport, table
from benchmarks.parakeet import MODEL
from onnxport.formats.hub import HubFolder, resolve


def run(folder: Path) -> str:
    speech = Path(os.environ["ONNXPORT_TEST_DATA"]) / "speech"
    saved, out = HubFolder(resolve(MODEL)), folder / "costs"
    (weights,) = saved.weights()
    source = folder / weights.name  # The limit writes its copy beside this.
    source.symlink_to(weights)
    export = onnxport("export", saved.path, "--to", "sherpa-onnx", "-o", out)
    limit = table(LIMIT_HEADINGS, beside_the_limit("Export", [*export, "--no-verify"], source, out))
    verified = measure([*export, "--samples", speech / "fleurs/fleurs-en-000.ogg"], runs=1)
    shutil.rmtree(out)
    size = weights.stat().st_size
    return f"""## Exporting parakeet

nvidia/parakeet-tdt-0.6b-v3 ({size / 1e9:.2f} GB) with `--no-verify`, against [the limit](#large-onnx-files):

{limit}

Verified on one clip of 11 s: {verified} ({verified.mebibytes * 2**20 / size:.2f} times the weights)."""
