"""The list of the kinds of data."""

from collections.abc import Sequence

from onnxport.core.job import Job
from onnxport.data.audio import AudioReader
from onnxport.data.points import PointsReader
from onnxport.data.reader import Reader
from onnxport.data.streams import StreamReader
from onnxport.data.tensor import TensorReader
from onnxport.data.text import TextReader
from onnxport.program.ports import DataKind, Input

READERS: dict[DataKind, type[Reader]] = {
    "tensor": TensorReader,
    "image": TensorReader,
    "points": PointsReader,
    "audio": AudioReader,
    "text": TextReader,
}


def reader_for(ports: Sequence[Input], job: Job) -> Reader:
    """Return the reader for the kind of data that the first of these inputs takes."""
    if ports and ports[0].kind == "audio" and ports[0].hop:
        return StreamReader(ports, job)
    return READERS[ports[0].kind if ports else "tensor"](ports, job)
