"""sherpa-onnx skips as many frames as the *index* of a TDT model's best duration logit.

So where the durations are not 0, 1, 2, ..., each logit moves to the index of its duration, and the gaps can never win.
"""

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.formats.speech import NemoDetails, Speech
from onnxport.passes.tape import OpTape

_NEVER = -10000.0


def columns(speech: Speech) -> list[int]:
    """Where each of the source's logits is in the written joiner's output."""
    tokens = speech.vocab_size + 1
    return [*range(tokens), *(tokens + duration for duration in speech.durations)]


def _place(model: Model, job: Job) -> str | None:
    speech = model.details.speech if isinstance(model.details, NemoDetails) else None
    if speech is None or speech.durations == list(range(len(speech.durations))):
        return None
    places = columns(speech)
    order = np.full(max(places) + 1, len(places), np.int64)
    order[places] = np.arange(len(places))

    graph = model.graphs["joiner"].graph
    logits, op = graph.outputs[0], OpTape(graph, "durations")
    placed = op.Gather(op.Pad(logits, [0] * 7 + [1], _NEVER), order, axis=3)
    assert logits.shape is not None
    name, logits.name = logits.name, "durations.unplaced"
    placed.name, placed.type, placed.shape = name, logits.type, ir.Shape([*logits.shape[:3], len(order)])
    graph.outputs[0] = placed
    return f"moved the logits of the durations {speech.durations} to those indices"


PLACE_DURATIONS = Pass("durations", _place)
