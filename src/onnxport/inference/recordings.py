"""A long recording goes through a bundle piece by piece, on any target whose input is audio."""

from collections.abc import Callable

from onnxport.core.running import Sample
from onnxport.data.audio import pieces_of
from onnxport.data.pauses import join_texts
from onnxport.program.ports import Interface
from onnxport.tasks.base import Result


def in_pieces(predict: Callable[[Sample], Result], sample: Sample, interface: Interface) -> Result:
    """The result of a recording that was cut has only its words: the pieces' tensors would fill the memory again."""
    if [port.kind for port in interface.inputs] != ["audio"]:
        return predict(sample)
    texts, last = [], None
    for piece in pieces_of(sample, interface.inputs[0]):
        last = predict(piece)
        if last.text is None:  # Only words can be joined.
            return predict(sample)
        texts.append(last.text)
    return last if last and len(texts) == 1 else Result(sample.name, text=join_texts(texts))
