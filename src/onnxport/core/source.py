"""What a source is, and what it loads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from onnxport.core.job import Job, Missing, Pass
from onnxport.core.model import Model, ModelKind
from onnxport.core.running import Candidate, Reference
from onnxport.options.dense import SourceOptions
from onnxport.precision import Precision

AnyOptions = TypeVar("AnyOptions", bound=SourceOptions)


@dataclass(frozen=True)
class TaskChoice:
    name: str
    assumed: bool = False
    """Whether only the shape of an output suggests it."""
    advice: tuple[str, ...] = ()
    """What else the model may be, with the option that says so."""


@dataclass
class ImportedModel:
    """A model as its source gives it, with what is needed to verify a build of it."""

    model: Model
    task: TaskChoice
    references: list[Reference]
    files: list[Path]
    """Every file that the model was read from."""
    passes: Sequence[Pass] = ()
    details: BaseModel | None = None
    """Further keys for the manifest's `source`."""
    versions: dict[str, str] = field(default_factory=dict)
    precision: Precision = Precision.FP32
    """The number format of the source itself."""
    unchecked: str = ""
    """Why the references have no runner, with the command that adds it."""
    own_checks: list[tuple[Reference, Candidate]] = field(default_factory=list)
    """Comparisons that need no build, such as of our processing steps with the framework's own."""
    processing_files: list[Path] = field(default_factory=list)
    """What the processing steps read, such as a tokeniser. They are copied into the bundle."""


@dataclass(frozen=True)
class Source(Generic[AnyOptions]):
    """A kind of model file. Its functions are given a `Path`, or whatever object a Python caller passed."""

    name: str
    gives: ModelKind
    options: type[AnyOptions]
    recognises: Callable[[Any], bool]
    load: Callable[[Any, AnyOptions, Job], ImportedModel]
    inspect: Callable[[Any, Job], dict[str, Any]]
    checked_against: str
    """What gives the right outputs, for the table of routes."""
    missing: Callable[[], list[Missing]] = list
    export_arguments: Callable[[Path, Job], list[Path | str]] = lambda path, job: [path]
    """The source and the options of the command that `inspect` suggests. What the file cannot tell is in capitals."""
