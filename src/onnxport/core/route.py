"""What a source, a pass and a target are. A route is a source and a target that it lists."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onnxport.core.findings import Findings
from onnxport.core.interface import Interface
from onnxport.core.ladder import Ladder
from onnxport.core.manifest import Manifest, StepRecord
from onnxport.core.model import Model
from onnxport.core.options import Options, Precision
from onnxport.core.running import Candidate, Probe, Sample


@dataclass
class Job:
    """What every stage of one export shares."""

    target: str
    options: Options
    scratch: Path
    """Removed when the job ends."""
    static_shapes: bool = False
    """Whether the target needs every size fixed."""
    resources: ExitStack = field(default_factory=ExitStack)
    """Closed when the job ends: worker processes and open files."""
    steps: list[StepRecord] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sample_files: list[Path] = field(default_factory=list)

    def record(self, step: str, change: str) -> None:
        """A step that runs again says what it has changed in all, and keeps its place."""
        steps = {each.name: each for each in self.steps} | {step: StepRecord(name=step, change=change)}
        self.steps[:] = steps.values()

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)


@contextmanager
def temporary_job(target: str, options: Options, *, static_shapes: bool = False) -> Iterator[Job]:
    """A job for a command that writes no bundle."""
    with TemporaryDirectory(prefix="onnxport-") as scratch, ExitStack() as resources:
        yield Job(target, options, Path(scratch), static_shapes, resources)


@dataclass(frozen=True)
class Pass:
    """A rewrite in place. `run` returns what it changed, in words, or None."""

    name: str
    run: Callable[[Model, Job], str | None]


@dataclass(frozen=True)
class Missing:
    """Something that is not installed, and the command that adds it."""

    what: str
    command: str
    only_for_checks: bool = False
    """The route works without it, but checks less."""


@dataclass
class Loaded:
    model: Model
    probes: list[Probe]
    files: list[Path]
    """Every file that the model was read from."""
    passes: Sequence[Pass] = ()
    details: dict[str, Any] = field(default_factory=dict)
    """JSON for the manifest's `source`."""
    versions: dict[str, str] = field(default_factory=dict)
    unchecked: str = ""
    """Why the probes have no reference, with the command that adds it."""


@dataclass(frozen=True)
class Source:
    """`subject` below is a `Path`, or whatever object a Python caller passed."""

    name: str
    routes: Mapping[str, frozenset[str]]
    """The targets that it reaches, each with the options that the source honours on the way."""
    recognises: Callable[[Any], bool]
    load: Callable[[Any, Job], Loaded]
    inspect: Callable[[Any, Job], dict[str, Any]]
    missing: Callable[[], list[Missing]] = list


@dataclass
class Built:
    main_file: str
    interface: Interface
    candidates: list[Candidate]
    companions: dict[str, Interface] = field(default_factory=dict)
    """Other model files in the bundle that are fed differently."""
    details: dict[str, Any] = field(default_factory=dict)
    """JSON for the manifest's `target`."""
    versions: dict[str, str] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    """What the caller must know beyond the host steps, such as the call that loads the bundle."""
    model_files: list[str] = field(default_factory=list)
    """The files whose size counts, where that is more than the main file."""


def _no_check(job: Job) -> None:
    """Every combination of this target's options is valid."""


@dataclass(frozen=True)
class Target:
    name: str
    options: frozenset[str]
    precisions: tuple[Precision, ...]
    """The first is the default."""
    passes: Callable[[Job], Iterable[Pass]]
    """Each pass has run by the time that the next is asked for."""
    build: Callable[[Model, Job, Path], Built]
    """Writes the target's files into the folder. Raises `RunError` if the target cannot take the model."""
    reopen: Callable[[Path, Manifest, Job], list[Candidate]]
    """Ways to run a bundle that was written earlier."""
    static_shapes: bool = False
    ladder: Callable[[Model, Job, Sequence[Sample]], Ladder] | None = None
    """Its other number formats. The list of calibration samples is filled before any recipe is built."""
    calibrates: bool = True
    check: Callable[[Path, Job], Findings] | None = None
    """Holds an ONNX file, as it is, against what the target takes."""
    check_options: Callable[[Job], None] = _no_check
    """Runs before the source is loaded, so that a bad option or a missing toolchain costs no time."""
    missing: Callable[[], list[Missing]] = list
