"""Trains digits.nemo, a tiny transducer for spoken digits, and writes digits.flac. Needs NeMo and espeak-ng.

The voices are synthetic, and the clip is a new sequence of the words that the model was trained on.
"""

import contextlib
import gzip
import io
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import soundfile
import soxr
import torch
from omegaconf import OmegaConf

from onnxport.sources.torchvision_ops import prepare_torchvision

HERE = Path(__file__).resolve().parent
DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOICES = ["en-us", "en-gb", "en-us+f3"]
RATE, FRAME, WIDTH, STEPS = 16000, 1280, 32, 700
MODULES = "nemo.collections.asr.modules"
rng = np.random.default_rng(0)


def speak(word, voice):
    wave = subprocess.run(["espeak-ng", "-v", voice, "--stdout", word], capture_output=True, check=True).stdout
    audio, rate = soundfile.read(io.BytesIO(wave), dtype="float32")
    return soxr.resample(np.trim_zeros(audio), rate, RATE)


def clip(recordings, words):
    """The audio, and the encoder frames in which each word begins and ends."""
    parts, spans = [np.zeros(rng.integers(800, 3200))], []
    for word in words:
        start, sound = sum(map(len, parts)), recordings[word][rng.integers(len(VOICES))]
        spans.append((start // FRAME, (start + len(sound)) // FRAME))
        parts += [sound * rng.uniform(0.4, 0.9), np.zeros(rng.integers(800, 3200))]
    audio = np.concatenate(parts)
    return (audio + rng.normal(0, rng.uniform(0.0005, 0.004), len(audio))).astype(np.float32), spans


def new_model():
    Path("tokenizer").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(DIGITS),
        model_prefix="tokenizer/tokenizer",
        model_type="word",
        vocab_size=len(DIGITS) + 1,
        bos_id=-1,
        eos_id=-1,
    )
    Path("tokenizer/vocab.txt").write_text("\n".join(DIGITS))
    config = f"""
    sample_rate: {RATE}
    model_defaults: {{enc_hidden: {WIDTH}, pred_hidden: {WIDTH}}}
    tokenizer: {{dir: tokenizer, type: bpe}}
    preprocessor: {{_target_: {MODULES}.AudioToMelSpectrogramPreprocessor, features: 80, window_size: 0.025, pad_to: 0}}
    encoder: {{_target_: {MODULES}.ConformerEncoder, feat_in: 80, n_layers: 1, d_model: {WIDTH}, n_heads: 2,
      subsampling: dw_striding, subsampling_factor: 8, subsampling_conv_channels: 8, conv_kernel_size: 9,
      ff_expansion_factor: 2, xscaling: false, dropout: 0.0, dropout_pre_encoder: 0.0, dropout_emb: 0.0}}
    decoder: {{_target_: {MODULES}.RNNTDecoder, prednet: {{pred_hidden: {WIDTH}, pred_rnn_layers: 1}}}}
    joint: {{_target_: {MODULES}.RNNTJoint, jointnet: {{joint_hidden: {WIDTH}, activation: relu}}}}
    decoding: {{strategy: greedy_batch, greedy: {{}}}}
    loss: {{loss_name: pytorch}}
    """
    prepare_torchvision()
    from nemo.collections.asr.models import EncDecRNNTBPEModel

    return EncDecRNNTBPEModel(OmegaConf.create(config))


def example(model, recordings):
    """The times of the words are known, so each cell of the lattice gets a label, and no transducer loss is needed."""
    words = list(rng.choice(DIGITS, rng.integers(1, 6), replace=False))
    audio, spans = clip(recordings, words)
    features, length = model.preprocessor(input_signal=torch.tensor(audio)[None], length=torch.tensor([len(audio)]))
    tokens, blank = model.tokenizer.text_to_ids(" ".join(words)), model.tokenizer.vocab_size
    labels = torch.full((int(length) // 8, len(words) + 1), -100)
    for said in range(len(words) + 1):
        since, until = spans[said - 1][0] if said else 0, spans[said][0] + 1 if said < len(words) else None
        labels[since:until, said] = blank
        if said < len(words):
            labels[spans[said][0] + 2 : spans[said][1], said] = tokens[said]
    return features[0, :, : int(length)].T, torch.tensor(tokens), labels


def train(model, examples):
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=STEPS, pct_start=0.1)
    pad = torch.nn.utils.rnn.pad_sequence
    model.train()
    for _ in range(STEPS):
        features, tokens, labels = zip(*(examples[i] for i in rng.integers(len(examples), size=8)), strict=True)
        lengths = torch.tensor([len(each) for each in features])
        encoded, _ = model.encoder(audio_signal=pad(features, True).transpose(1, 2), length=lengths)
        scores = model.joint.joint(encoded.transpose(1, 2), model.decoder.predict(pad(tokens, True))[0])
        wanted = torch.full(scores.shape[:3], -100)
        for row, each in zip(wanted, labels, strict=True):
            row[: each.shape[0], : each.shape[1]] = each
        optimiser.zero_grad()
        torch.nn.functional.nll_loss(scores.flatten(0, 2), wanted.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimiser.step()
        schedule.step()


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    recordings = {word: [speak(word, voice) for voice in VOICES] for word in DIGITS}
    soundfile.write(HERE / "digits.flac", clip(recordings, ["four", "two", "seven", "one"])[0], RATE)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        model = new_model().eval()
        train(model, [example(model, recordings) for _ in range(400)])
        model.save_to("digits.nemo")
        (HERE / "digits.nemo").write_bytes(gzip.compress(Path("digits.nemo").read_bytes(), mtime=0))


if __name__ == "__main__":
    main()
