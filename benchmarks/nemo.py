"""A model of parakeet-tdt-0.6b-v3's size, exported by onnxport and through NeMo."""

import shutil
from pathlib import Path

from benchmarks.harness import LIMIT_HEADINGS, beside_the_limit, measure, onnxport, python, table

MAKE = """
import sys, torch
from onnxport.sources.torchvision_ops import prepare_torchvision
prepare_torchvision()
from nemo.collections.asr.models import EncDecRNNTModel
from omegaconf import OmegaConf
modules, labels, durations = "nemo.collections.asr.modules.", [chr(0x4E00 + i) for i in range(8192)], [0, 1, 2, 3, 4]
torch.manual_seed(0)
EncDecRNNTModel(OmegaConf.create({
    "sample_rate": 16000, "labels": labels, "model_defaults": {"enc_hidden": 1024, "pred_hidden": 640},
    "preprocessor": {"_target_": modules + "AudioToMelSpectrogramPreprocessor", "features": 128, "window_size": 0.025},
    "encoder": {"_target_": modules + "ConformerEncoder", "feat_in": 128, "n_layers": 24, "d_model": 1024,
        "n_heads": 8, "subsampling": "dw_striding", "subsampling_factor": 8, "subsampling_conv_channels": 256,
        "conv_kernel_size": 9, "use_bias": False, "xscaling": False},
    "decoder": {"_target_": modules + "RNNTDecoder", "prednet": {"pred_hidden": 640, "pred_rnn_layers": 2}},
    "joint": {"_target_": modules + "RNNTJoint", "num_extra_outputs": 5,
        "jointnet": {"joint_hidden": 640, "activation": "relu", "dropout": 0.2}},
    "decoding": {"strategy": "greedy_batch", "greedy": {}, "model_type": "tdt", "durations": durations},
    "loss": {"loss_name": "tdt_pytorch", "tdt_pytorch_kwargs": {"durations": durations}},
})).save_to(sys.argv[1])
"""
THROUGH_NEMO = """
import os, sys, onnx
from onnxport.sources.torchvision_ops import prepare_torchvision
prepare_torchvision()
from nemo.collections.asr.models import ASRModel
model = ASRModel.restore_from(sys.argv[1], map_location="cpu").eval()
os.makedirs(sys.argv[2])
os.chdir(sys.argv[2])
for name, module in (("encoder", model.encoder), ("decoder", model.decoder), ("joiner", model.joint)):
    module.export(name + ".onnx")
encoder = onnx.load("encoder.onnx")
encoder.metadata_props.add(key="vocab_size", value="8192")
onnx.save(encoder, "encoder.onnx", save_as_external_data=True, location="encoder.weights")
"""
RUN_ENCODERS = """
import sys, time, numpy as np, onnxruntime
settings = onnxruntime.SessionOptions()
settings.intra_op_num_threads = 1
sessions = [onnxruntime.InferenceSession(path, settings) for path in sys.argv[1:]]
for seconds, runs in ((5, 21), (20, 11)):
    features = np.random.default_rng(0).standard_normal((1, 128, 100 * seconds), np.float32)
    feeds, times, outputs = {"audio_signal": features, "length": np.array([100 * seconds])}, [], []
    for session in sessions * runs:
        start = time.process_time()
        outputs.append(session.run(None, feeds)[0])
        times.append(time.process_time() - start)
    ours, theirs = np.array(times[::2]), np.array(times[1::2])
    print(seconds, runs, *np.median([ours, theirs, theirs / ours], axis=1), np.abs(outputs[0] - outputs[1]).max())
"""


def run(folder: Path) -> str:
    model, ours, theirs, copy = (folder.absolute() / name for name in ("big.nemo", "ours", "theirs", "copy"))
    measure(python(MAKE, model), runs=1)
    export = onnxport("export", model, "--to", "sherpa-onnx", "--no-verify", "-o", ours)
    limit = table(LIMIT_HEADINGS, beside_the_limit("Export", export, model, ours))
    costs = {
        "onnxport": measure(export, before=lambda: shutil.rmtree(ours, ignore_errors=True)),
        "onnxport, to int8": measure(
            onnxport("export", model, "--to", "sherpa-onnx", "--no-verify", "--precision", "int8", "-o", copy), runs=1
        ),
        "NeMo": measure(python(THROUGH_NEMO, model, theirs), runs=1),
    }
    own = costs["onnxport"]
    exports = table(
        ["Export", "Time and memory", "CPU time", "Time, against onnxport"],
        [
            [name, cost, f"{cost.cpu_seconds:.1f} s", f"{cost.seconds / own.seconds:.2f}x"]
            for name, cost in costs.items()
        ],
    )
    encoders = table(
        ["Audio", "Pairs", "onnxport's encoder", "NeMo's", "NeMo's time over ours", "Largest difference"],
        speeds(ours, theirs),
    )
    return f"""## NeMo to sherpa-onnx

A model of parakeet-tdt-0.6b-v3's size ({model.stat().st_size / 1e9:.2f} GB) with random weights, with `--no-verify`.
NeMo loads it, exports three graphs and adds metadata. The last two rows are one run each.

{exports}

Against [the limit](#large-onnx-files):

{limit}

The exported encoders in onnxruntime, in median CPU time on one thread:

{encoders}"""


def speeds(*bundles: Path) -> list[list[str]]:
    output = measure(python(RUN_ENCODERS, *(bundle / "encoder.onnx" for bundle in bundles)), runs=1).output
    rows = [map(float, line.split()) for line in output.splitlines()]
    return [
        [f"{seconds:g} s", f"{runs:g}", f"{ours:.2f} s", f"{theirs:.2f} s", f"{ratio:.2f}x", f"{difference:.1e}"]
        for seconds, runs, ours, theirs, ratio, difference in rows
    ]
