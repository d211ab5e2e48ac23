"""What the speech sources have in common: the reference for whole transcripts."""

from collections.abc import Callable

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import TRANSCRIPTS
from onnxport.core.running import Reference, Runner, Sample
from onnxport.program.ports import Interface

_NOISE_SECONDS = 2


def listening_reference(
    recordings: Callable[[], list[Sample]], source: Runner | None, recognizer: Interface, job: Job
) -> Reference:
    if job.data.samples:
        return Reference(recordings, source, TRANSCRIPTS, recognizer)
    # What a model makes of noise is no evidence, but the runtime must still load the bundle and decode.
    (port,) = recognizer.inputs
    assert port.sample_rate
    noise = np.random.default_rng(0).standard_normal(_NOISE_SECONDS * port.sample_rate, np.float32) / 100
    return Reference(lambda: [Sample("noise", {port.key: noise}, generated=True)], None, TRANSCRIPTS)
