"""nvidia/parakeet-tdt-0.6b-v3 on its published weights: what each number format loses."""

import os
import shutil
from pathlib import Path

import numpy as np

import onnxport as library
from benchmarks.harness import measure, python, table
from onnxport.tasks.speech.accuracy import Errors, normalized_words

MODEL = "hf:nvidia/parakeet-tdt-0.6b-v3"
SCHEMES = ("int8", "int8-weights", "int8-encoder", "fp16")
QUANTIZE_DYNAMIC = """
import sys
from onnxport.runners.ort import onnxruntime
onnxruntime()
from onnxruntime.quantization import QuantType, quantize_dynamic
for name, kind in (("encoder", QuantType.QUInt8), ("decoder", QuantType.QInt8), ("joiner", QuantType.QInt8)):
    quantize_dynamic(f"{sys.argv[1]}/{name}.onnx", f"{sys.argv[2]}/{name}.int8.onnx", weight_type=kind)
"""


def run(folder: Path) -> str:
    speech = Path(os.environ["ONNXPORT_TEST_DATA"]) / "speech"
    clips = sorted(speech.glob("fleurs/*.ogg"))
    said = [normalized_words(clip.with_suffix(".txt").read_text()) for clip in clips]
    lengths = np.array([len(words) for words in said])
    draws = np.random.default_rng(0).integers(len(clips), size=(1000, len(clips)))

    bundles = {"fp32": library.export(MODEL, to="sherpa-onnx", out=folder / "fp32", verify=False).path}
    for scheme in SCHEMES:
        bundles[scheme] = library.export(MODEL, to="sherpa-onnx", out=folder / scheme, recipe=scheme, verify=False).path
    bundles["quantize_dynamic"] = quantize_with_onnxruntime(bundles["fp32"], bundles["int8"], folder / "peer")
    heard = {name: transcribe(bundle, clips) for name, bundle in bundles.items()}

    def errors(references: list[list[str]], name: str) -> np.ndarray:
        return np.array([Errors.between(*pair).errors for pair in zip(references, heard[name], strict=True)])

    rows = []
    for name, bundle in bundles.items():
        loss = errors(said, name) - errors(said, "fp32")
        low, high = np.quantile(loss[draws].sum(1) / lengths[draws].sum(1), [0.025, 0.975])
        size = sum(path.stat().st_size for path in bundle.iterdir() if path.suffix in (".onnx", ".weights"))
        rate = errors(said, name).sum() / lengths.sum()
        against = [f"{low:+.4f} to {high:+.4f}", errors(heard["fp32"], name).sum()] if name != "fp32" else ["", ""]
        rows.append([f"`{name}`", f"{size / 1e6:,.0f} MB", f"{rate:.4f}", *against])
    headings = ["Build", "Size", "Word error rate", "Its rise over fp32, 95% interval", "Words unlike fp32's"]
    return f"""## Parakeet on its published weights

nvidia/parakeet-tdt-0.6b-v3 in sherpa-onnx, without calibration, on {len(clips)} clips of Google's FLEURS
(five languages, {lengths.sum():,} words). Numbers are not normalised. The interval is a bootstrap over the clips.
onnxruntime's `quantize_dynamic` has the settings of sherpa-onnx's own script. The clips are too few to say whether it
or `int8` is better: another processor, or inaudible noise in the clips, changes which of the two has fewer errors.

{table(headings, rows)}"""


def quantize_with_onnxruntime(fp32: Path, int8: Path, out: Path) -> Path:
    """Make a copy of the bundle `int8`, with the graphs that `quantize_dynamic` makes of `fp32`."""
    shutil.copytree(int8, out, ignore=shutil.ignore_patterns("*.onnx"))
    measure(python(QUANTIZE_DYNAMIC, fp32, out), runs=1)
    return out


def transcribe(bundle: Path, clips: list[Path]) -> list[list[str]]:
    with library.load(bundle) as loaded:
        return [normalized_words(loaded.run(clip).text) for clip in clips]
