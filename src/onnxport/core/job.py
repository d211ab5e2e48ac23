"""What the stages of one command share: a scratch folder, the user's data, and what they have to report."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from onnxport.core.manifest import Change
from onnxport.core.model import Model
from onnxport.core.private import PrivateText
from onnxport.options.general import DataOptions
from onnxport.precision import Precision


@dataclass(frozen=True)
class Constraints:
    """What the build asks of the model. A source reads these, and knows nothing else of the target."""

    target: str = ""
    """The target's name, for messages."""
    default_precision: Precision = Precision.FP32
    static_shapes: bool = False
    """Whether every dimension must be fixed."""
    reduced_precision: bool = False
    """Whether the build computes in less than fp32."""
    may_quantize: bool = False
    """Whether the user asked for an integer format, or for a search that tries one."""
    lacking_operators: frozenset[str] = frozenset()
    """The operators that the target cannot run, and that a task may move into postprocessing."""
    ships_processing: bool = True
    """False where two plain models are compared, so that the processing steps only feed the comparison."""
    is_export: bool = False
    """False in `verify`, where a source must be read as its bundle was."""


@dataclass
class Job:
    scratch: Path
    """A folder that is removed when the job ends."""
    data: DataOptions = field(default_factory=DataOptions.model_construct)
    constraints: Constraints = field(default_factory=Constraints)
    verifies: bool = True
    """False with --no-verify."""
    resources: ExitStack = field(default_factory=ExitStack)
    """Closed when the job ends: worker processes and open files."""
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    board_doubts: set[str] = field(default_factory=set)
    """Which of the doubts a board removes by giving right answers."""
    sample_files: list[Path] = field(default_factory=list)
    are_recordings: dict[tuple[Path, ...], bool] = field(default_factory=dict)
    """What `has_recordings` has found, so that a large folder is listed only once for it."""
    private: PrivateText = field(default_factory=PrivateText)
    reads_user_data: bool = False

    def for_user_data(self) -> Self:
        """The same job for a reader of samples or labels. Its warnings and doubts stay out of the bundle."""
        return replace(self, reads_user_data=True)

    def without_samples(self) -> Self:
        """The same job, with generated inputs in place of the user's."""
        return replace(self, data=self.data.model_copy(update={"samples": []}))

    def unrecorded(self) -> Self:
        """The same job for work on a copy of the model, whose changes and warnings are of no interest."""
        return replace(self, changes=[], warnings=[])

    @contextmanager
    def forgetting_on_error(self) -> Iterator[None]:
        """If the block raises, drop the changes, warnings and doubts that it noted."""
        before = list(self.changes), list(self.warnings), list(self.doubts)
        try:
            yield
        except Exception:
            self.changes[:], self.warnings[:], self.doubts[:] = before
            raise

    def with_constraints(self, **changes: Any) -> Self:
        return replace(self, constraints=replace(self.constraints, **changes))

    def record(self, name: str, change: str) -> None:
        """Note for the manifest what a pass has changed. If it runs again, the new text takes the place of the old."""
        changes = {each.name: each for each in self.changes} | {name: Change(name=name, change=change)}
        self.changes[:] = changes.values()

    def warn(self, warning: str) -> None:
        """Tell the user something that leaves the result right."""
        if warning not in self.warnings:
            self.warnings.append(warning)
            self._note_if_private(warning)

    def doubt(self, reason: str) -> None:
        """Note a reason why the result may be wrong that no comparison can show. The verdict is then `inconclusive`."""
        if reason not in self.doubts:
            self.doubts.append(reason)
            self._note_if_private(reason)

    def doubt_on_board(self, reason: str) -> None:
        """Note a doubt about what a board will do. A check on a board that passes removes it."""
        self.doubt(reason)
        self.board_doubts.add(reason)

    def doubt_processing(self, reason: str) -> None:
        """Note a doubt about the pre- or postprocessing. It is only a warning where no bundle holds those steps."""
        if self.constraints.ships_processing:
            self.doubt(reason)
        else:
            self.warn(reason)

    def doubt_samples(self, reason: str) -> None:
        """Note a sign that the samples are unlike the model's real inputs. A comparison in float holds on any input."""
        if self.data.labels or self.constraints.may_quantize:
            self.doubt(reason)
        else:
            self.warn(reason)

    def _note_if_private(self, sentence: str) -> None:
        if self.reads_user_data:
            self.private.sentences.add(sentence)


@contextmanager
def temporary_job(data: DataOptions | None = None, constraints: Constraints | None = None) -> Iterator[Job]:
    """A job for a command that writes no bundle."""
    with TemporaryDirectory(prefix="onnxport-") as scratch, ExitStack() as resources:
        yield Job(
            Path(scratch), data or DataOptions.model_construct(), constraints or Constraints(), resources=resources
        )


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
