"""Writes sentence.flac, for the README. Needs piper-tts.

The voice is synthetic: Piper's en_US-ljspeech-medium, which was trained on Keith Ito's public-domain LJ Speech.
"""

from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from piper import PiperVoice

SENTENCE = "The camera on the roof can count the cars in the street."
VOICE, RATE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 16000

voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")))
audio = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(SENTENCE)])
soundfile.write(
    Path(__file__).with_name("sentence.flac"), 0.8 * soxr.resample(audio, voice.config.sample_rate, RATE), RATE
)
