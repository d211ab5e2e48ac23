"""The files that sherpa-onnx loads, and what differs between its families of models."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.formats.onnx import write_onnx
from onnxport.formats.speech import Word
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.program.ports import Interface

TOKENS = "tokens.txt"
HOTWORDS = "bpe.vocab"
BLANK = "<blk>"


@dataclass(frozen=True)
class Constructor:
    """The call that loads a bundle. The advice, the generated program and the check share it."""

    name: str
    files: dict[str, str]
    settings: dict[str, object]


@dataclass(frozen=True)
class Hypothesis:
    """A transcript, and the number of its tokens."""

    text: str
    tokens: int
    pieces: Sequence[str] = ()
    """The text of each token. These three are empty where sherpa-onnx has no times."""
    starts: Sequence[float] = ()
    durations: Sequence[float] = ()


@dataclass(frozen=True)
class MinVersion:
    version: str
    otherwise: str
    """What happens in older ones, as a sentence."""


OLDEST_TRIED = MinVersion("1.12.26", "Older ones were not tried.")


class Family(ABC):
    """A family of speech models: how sherpa-onnx loads them, and how it is fed."""

    why_words_differ: ClassVar[str]
    """Why a correct bundle can transcribe a word differently from the source, as a sentence."""
    graphs: tuple[str, ...]
    recognizer: Interface

    @abstractmethod
    def min_version(self) -> MinVersion:
        """Return the oldest sherpa-onnx that loads the model and decodes it rightly."""

    @abstractmethod
    def write_tokens(self, model: Model, folder: Path) -> None:
        """Write the vocabulary into `folder`."""

    @abstractmethod
    def constructor(self, precision: Precision) -> Constructor:
        """Return the call that loads the bundle."""

    @abstractmethod
    def advice(self, model: Model) -> list[str]:
        """What the caller must know beyond the constructor."""

    @abstractmethod
    def candidates(self, folder: Path, precision: Precision, scratch: Path) -> list[Candidate]:
        """The parts of the bundle, each driven as sherpa-onnx drives it."""

    @abstractmethod
    def feeding(self) -> partial[str]:
        """Return a function that feeds `audio` to `decode` as the advice says, and returns the text.

        It wraps a plain function, because generated programs hold its source.
        """

    def transcribe(self, audio: Array, decode: Callable[[Array], Hypothesis]) -> str:
        return self.feeding()(audio, decode)

    def timed_tokens(self, hypothesis: Hypothesis) -> list[Word]:
        """Return the tokens with their times in the audio that `feeding` was given, or none if they have no times."""
        return []


def file_of(graph: str, precision: Precision) -> str:
    """Return the file name of a graph, such as encoder.int8.onnx."""
    stem = "model" if graph == "ctc" else graph
    return f"{stem}.onnx" if precision is Precision.FP32 else f"{stem}.{precision}.onnx"


def weights_file(graph_file: str) -> str:
    return f"{Path(graph_file).stem}.weights"


def write_graphs(model: Model, folder: Path, precision: Precision) -> list[Path]:
    """Write a file for each graph. Returns the files that hold the weights of graphs too large to hold their own."""
    weight_files = []
    for name, graph in model.graphs.items():
        path = folder / file_of(name, precision)
        weight_files += write_onnx(graph, path, weights_name=weights_file(path.name), hashed=True)[1:]
    return weight_files
