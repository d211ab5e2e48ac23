"""Which parts of a recording go to a recogniser."""

import numpy as np
import pytest
import soundfile
import soxr

from onnxport.data.audio import read_audio
from onnxport.data.utterances import utterances
from support import ROOT, weights

RATE = 16000
CLIP = soundfile.read(ROOT / "examples/digits.flac", dtype="float32")[0]


def noise(seconds, slope=0):
    """Its power falls by 3 dB an octave for each step of `slope`."""
    spectrum = np.fft.rfft(weights(int(seconds * RATE)))
    audio = np.fft.irfft(spectrum / np.maximum(np.fft.rfftfreq(int(seconds * RATE), 1 / RATE), 30) ** (slope / 2))
    return audio / audio.std()


def kept(audio):
    mask = np.zeros(len(audio), bool)
    for position, piece in utterances(np.array_split(audio.astype(np.float32), 7), RATE):
        assert np.array_equal(piece, audio[position:][: len(piece)].astype(np.float32))
        mask[position:][: len(piece)] = True
    return mask


NO_SPEECH = {
    "silence": lambda: np.zeros(40 * RATE),
    "hiss": lambda: noise(40) / 1000,
    "a loud fan": lambda: noise(40, 1) / 10,
    "rumble": lambda: noise(40, 2) / 100,
    "hum": lambda: np.sign(np.sin(np.arange(40 * RATE) * 2 * np.pi * 50 / RATE + 0.1)) / 300 + noise(40) / 3000,
    "a telephone line": lambda: soxr.resample(noise(20) / 300, 8000, RATE),
    "noise that starts and stops": lambda: np.pad(noise(12) / 300, 5 * RATE),
    "noise that swells": lambda: noise(40) * (2 + np.sin(np.arange(40 * RATE) / RATE)) / 1000,
    "a ticking clock": lambda: noise(40) / 1000 * np.where((np.arange(40 * RATE) + 999) % 15001 < 80, 30, 1),
    "the last bit flickering": lambda: np.rint(noise(40) / 6) / 2**15,
}


@pytest.mark.parametrize("name", NO_SPEECH)
def test_steady_sound_is_left_out(name):
    assert not kept(NO_SPEECH[name]()).any()


@pytest.mark.parametrize(("gain", "noise_level"), [(1, 0), (1, 0.01), (1e-2, 1e-4), (1e-3, 0), (3e-4, 0)])
def test_speech_of_any_level_stays_beside_loud_speech(gain, noise_level):
    audio, is_speech = noise_level * noise(70, 1), np.zeros(70 * RATE, bool)
    for second, level in ((0, gain), (8, 1), (15, gain), (44, gain)):
        audio[second * RATE :][: len(CLIP)] += level * CLIP
        is_speech[second * RATE :][: len(CLIP)] = True
    mask = kept(audio)
    assert mask[is_speech].all()
    assert not mask[25 * RATE : 39 * RATE].any()
    assert not mask[52 * RATE :].any()


def test_a_short_sound_goes_with_the_speech_beside_it_and_a_word_alone_stays():
    word = CLIP[2500:7500]
    audio = np.concatenate([CLIP, np.zeros(6 * RATE), word, np.zeros(50 * RATE), word, np.zeros(9 * RATE)])
    (start, first), (position, second) = utterances([audio], RATE)
    assert (start, np.count_nonzero(first)) == (0, np.count_nonzero(CLIP) + np.count_nonzero(word))
    assert (position // RATE, np.count_nonzero(second)) == (57, np.count_nonzero(word))


@pytest.mark.parametrize("audio", [CLIP, np.pad(CLIP, 2 * RATE), CLIP[3000:6000], CLIP[:100]], ids=len)
def test_a_short_recording_with_speech_stays_whole(audio):
    assert [(position, len(piece)) for position, piece in utterances([audio], RATE)] == [(0, len(audio))]


@pytest.mark.parametrize(("level", "snr_db"), [(1e-4, 100), (1e-3, 0), (0.05, 0)])
def test_real_speech_stays_however_quiet_or_noisy(level, snr_db, data):
    for path in sorted((data / "speech/ljspeech").glob("*.wav"))[::2]:
        clip = read_audio(path, RATE)
        audio = np.pad(clip / clip.std(), (5 * RATE, 15 * RATE))
        audio += noise(len(audio) // RATE + 1, 1)[: len(audio)] * 10 ** (-snr_db / 20)
        assert kept(np.rint(level * audio * 2**15) / 2**15)[5 * RATE :][: len(clip)].all(), path.name


def test_channels_that_cancel_do_not_make_silence(tmp_path):
    left = np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype(np.float32)
    for right, expected in ((-left, left), (0 * left, left / 2)):
        soundfile.write(tmp_path / "a.wav", np.stack([left, right], 1), 8000, "FLOAT")
        np.testing.assert_array_equal(read_audio(tmp_path / "a.wav", 8000), expected)
