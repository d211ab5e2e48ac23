"""What differs between the families of models that sherpa-onnx loads."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

from onnxport.core.model import Model
from onnxport.core.running import Candidate
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.program.ports import Interface


@dataclass(frozen=True)
class Constructor:
    """The call that loads a bundle. The advice, the generated program and the check share it."""

    name: str
    files: dict[str, str]
    settings: dict[str, object]


@dataclass(frozen=True)
class Hypothesis:
    text: str
    tokens: int


@dataclass(frozen=True)
class LeastVersion:
    version: str
    otherwise: str
    """What happens in older ones, as a sentence."""


OLDEST_TRIED = LeastVersion("1.12.26", "Older ones were not tried.")


class Family(ABC):
    why_words_differ: ClassVar[str]
    """From the source's, in a correct bundle."""
    graphs: tuple[str, ...]
    recognizer: Interface

    @abstractmethod
    def least_version(self) -> LeastVersion: ...

    @abstractmethod
    def write_tokens(self, model: Model, folder: Path) -> None: ...

    @abstractmethod
    def constructor(self, precision: Precision) -> Constructor: ...

    @abstractmethod
    def advice(self, model: Model) -> list[str]:
        """What the caller must know beyond the constructor."""

    @abstractmethod
    def candidates(self, folder: Path, precision: Precision, scratch: Path) -> list[Candidate]:
        """The parts of the bundle, each driven as sherpa-onnx drives it."""

    @abstractmethod
    def feeding(self) -> partial[str]:
        """Feeds `audio` to `decode` as the advice says. A plain function, as generated programs hold its source."""

    def transcribe(self, audio: Array, decode: Callable[[Array], Hypothesis]) -> str:
        return self.feeding()(audio, decode)
