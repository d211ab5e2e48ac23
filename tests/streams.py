"""Models with state, and recordings for them."""

import numpy as np
import soundfile

from support import run_onnx, save, weights

HOP, RATE = 16, 8000
DENOISER = {"sample_rate": RATE, "chunk": HOP}


def denoiser(path, *, leak=0.9, state_in="cache_in", state_out="cache_out", setting=""):
    """Takes 4 earlier and 16 new samples, and gives 16. Its state has four axes, which an NPU takes channels last."""
    gain = "Mul(plain, gain)" if setting else "Identity(plain)"
    text = f"""
        g (float[1,20] audio, float[1,4,2,3] {state_in}{setting}) => (float[1,16] clean, float[1,4,2,3] {state_out}) {{
            heard = MatMul(audio, into)
            square = Reshape(heard, as_state)
            kept = Mul({state_in}, leak)
            both = Add(kept, square)
            {state_out} = Tanh(both)
            flat = Reshape({state_out}, as_row)
            plain = MatMul(flat, back)
            clean = {gain}
        }}"""
    shapes = {"as_state": np.array([1, 4, 2, 3]), "as_row": np.array([1, 24])}
    into, back = weights(20, 24, scale=0.3), weights(24, 16, seed=1, scale=0.2)
    return save(path, text, into=into, back=back, leak=np.float32(leak), **shapes)


def loudness_detector(path):
    """A voice activity detector of any chunk size, with the earlier level as its state."""
    text = """
        g (float[1,N] audio, float[1,1] state) => (float[1,1] speech, float[1,1] new_state) {
            size = Abs(audio)
            level = ReduceMean<axes=[1]>(size)
            new_state = Mean(level, state)
            logit = Mul(new_state, gain)
            speech = Sigmoid(logit)
        }"""
    return save(path, text, gain=np.float32(10))


def sound(length, seed=0):
    """As a 16-bit file holds it."""
    return (np.random.default_rng(seed).integers(-6000, 6000, length) / 32768).astype(np.float32)


def recording(path, length=810, seed=0):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, sound(length, seed), RATE, "PCM_16")
    return path


def denoised_by_hand(model, audio):
    samples = np.concatenate([np.zeros(4), audio, np.zeros(-len(audio) % HOP)]).astype(np.float32)
    state, rows = np.zeros((1, 4, 2, 3), np.float32), []
    for start in range(0, len(samples) - 4, HOP):
        clean, state = run_onnx(model, samples[None, start : start + 20], state)
        rows.append(clean)
    return np.stack(rows)


def speech_with_pauses(path, data, seconds):
    """Write clips of speech with noise between them, some very quiet. Return the times of the clips."""
    import soxr

    random = np.random.default_rng(0)
    parts, times = [], []
    for number, file in enumerate(sorted((data / "speech/ljspeech").glob("*.wav"))[1:]):
        parts.append(random.normal(0, 3e-4, 16000))
        clip = soxr.resample(*soundfile.read(file), 16000) * (0.02 if number % 2 == 0 else 1)
        start = sum(map(len, parts)) / 16000
        parts.append(clip)
        times.append((start, start + len(clip) / 16000))
        if times[-1][1] > seconds:
            break
    soundfile.write(path, np.concatenate([*parts, random.normal(0, 3e-4, 16000)]), 16000, "PCM_16")
    return times
