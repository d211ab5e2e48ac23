"""openai/whisper-tiny, exported by onnxport and by a plain torch.onnx.export, on real speech."""

import json
import os
from pathlib import Path

import numpy as np

import onnxport as library
from benchmarks.harness import Cost, measure, onnxport, python, table
from onnxport.data.audio import read_audio
from onnxport.formats.hub import HubFolder, resolve
from onnxport.tasks.speech.accuracy import Errors, normalized_words

MODEL = "hf:openai/whisper-tiny"
PLAIN_EXPORT = """
import os, sys, torch, transformers
from onnxport.sources.torchvision_ops import prepare_torchvision
prepare_torchvision()
model = transformers.WhisperForConditionalGeneration.from_pretrained(sys.argv[1]).eval()
class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder, self.output = model.model.decoder, model.proj_out
    def forward(self, tokens, encoded):
        return self.output(self.decoder(tokens, encoder_hidden_states=encoded, use_cache=False)[0][:, -1])
os.makedirs(sys.argv[2], exist_ok=True)
os.chdir(sys.argv[2])
torch.onnx.export(model.model.encoder, (torch.zeros(1, 80, 3000),), "encoder.onnx", input_names=["mel"])
example, length = (torch.ones(1, 4).long(), torch.zeros(1, 1500, 384)), torch.export.Dim("length", max=447)
torch.onnx.export(Decoder().eval(), example, "decoder.onnx", dynamic_shapes=({1: length}, None))
"""
PLAIN_DECODING = """
import json, os, sys, numpy as np, onnxruntime, transformers
from onnxport.sources.torchvision_ops import prepare_torchvision
prepare_torchvision()
processor, settings = transformers.WhisperProcessor.from_pretrained(sys.argv[1]), onnxruntime.SessionOptions()
settings.intra_op_num_threads = 1
os.chdir(sys.argv[2])
encoder, decoder = (onnxruntime.InferenceSession(f"{name}.onnx", settings) for name in ("encoder", "decoder"))
prompt = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
texts = []
for audio in np.load(sys.argv[3]).values():
    mel = processor(audio, sampling_rate=16000, return_tensors="np").input_features
    encoded, tokens = encoder.run(None, {"mel": mel})[0], processor.tokenizer.convert_tokens_to_ids(prompt)
    while tokens[-1] != processor.tokenizer.eos_token_id and len(tokens) < 224:
        tokens.append(int(decoder.run(None, {"tokens": np.array([tokens]), "encoded": encoded})[0].argmax()))
    texts.append(processor.decode(tokens, skip_special_tokens=True))
print(json.dumps(texts))
"""


def run(folder: Path) -> str:
    speech, saved = Path(os.environ["ONNXPORT_TEST_DATA"]) / "speech", HubFolder(resolve(MODEL))
    saved.weights()
    english, german = speech / "ljspeech", sorted(speech.glob("fleurs/*-de-*.ogg"))
    labels = folder / "german.txt"
    labels.write_text("".join(f"{clip.name}|{clip.with_suffix('.txt').read_text().strip()}\n" for clip in german))

    results: dict[str, tuple[Path, Cost, str, str]] = {}
    for precision in ("fp32", "int8"):
        out = folder / precision
        cost = measure(
            onnxport("export", saved.path, "--to", "sherpa-onnx", "--precision", precision, "--no-verify", "-o", out)
        )
        rates = [
            f"{library.evaluate(out, samples=clips, labels=texts).value:.3f}"
            for clips, texts in ((english, english / "transcripts.txt"), (german, labels))
        ]
        results[f"onnxport, {precision}"] = (out, cost, *rates)
    plain = folder / "plain"
    cost = measure(python(PLAIN_EXPORT, saved.path, plain), runs=1)
    results["`torch.onnx.export`"] = (plain, cost, f"{plain_error_rate(saved.path, plain, english):.3f}", "")

    own = results["onnxport, fp32"][1]
    rows = [
        [name, cost, f"{cost.seconds / own.seconds:.1f}x", f"{cost.mebibytes / own.mebibytes:.1f}x", size(out), *rates]
        for name, (out, cost, *rates) in results.items()
    ]
    headings = ["Export", "Time and memory", "Time, against onnxport", "Memory", "Size", "WER, English", "WER, German"]
    return f"""## Whisper to sherpa-onnx

openai/whisper-tiny with `--no-verify`. The word error rate (WER) is on 32 clips of Keith Ito's LJ Speech and 10 German
clips of Google's FLEURS. Numbers are not normalised. `torch.onnx.export` ran once. Its files do not load in
sherpa-onnx, so a greedy loop in onnxruntime decodes them.

{table(headings, rows)}"""


def size(folder: Path) -> str:
    return f"{sum(path.stat().st_size for path in folder.glob('*.onnx*')) / 1e6:.0f} MB"


def plain_error_rate(model: Path, graphs: Path, clips: Path) -> float:
    lines = [line.split("|") for line in (clips / "transcripts.txt").read_text().splitlines()]
    audio = [read_audio(clips / f"{Path(line[0]).stem}.wav", 16000) for line in lines]
    np.savez(graphs / "audio.npz", *audio)
    texts = json.loads(measure(python(PLAIN_DECODING, model, graphs, graphs / "audio.npz"), runs=1).output)
    pairs = zip((line[-1] for line in lines), texts, strict=True)
    errors = [Errors.between(normalized_words(said), normalized_words(heard)) for said, heard in pairs]
    return sum(each.errors for each in errors) / sum(each.length for each in errors)
