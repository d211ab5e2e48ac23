"""What the stages of one command share."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from onnxport.core.manifest import Change
from onnxport.core.model import Model
from onnxport.core.options import Options, Precision
from onnxport.core.private import PrivateText


@dataclass
class Job:
    target: str
    options: Options
    scratch: Path
    """Removed when the job ends."""
    static_shapes: bool = False
    """Whether the target needs every size fixed."""
    precision: Precision = "fp32"
    """The target's own number format."""
    reduced_precision: bool = False
    """Whether the build computes in less than fp32."""
    lacking_operators: frozenset[str] = frozenset()
    """Those that the target cannot run, and that a task may move into host steps."""
    ships_processing: bool = True
    """False where two plain models are compared, so that the host steps only feed the comparison."""
    resources: ExitStack = field(default_factory=ExitStack)
    """Closed when the job ends: worker processes and open files."""
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    sample_files: list[Path] = field(default_factory=list)
    private: PrivateText = field(default_factory=PrivateText)
    reads_user_data: bool = False

    def for_user_data(self) -> Self:
        """The same job for a reader of samples or labels. Its warnings and doubts stay out of the bundle."""
        return replace(self, reads_user_data=True)

    def record(self, name: str, change: str) -> None:
        """A pass that runs again says what it has changed in all, and keeps its place."""
        changes = {each.name: each for each in self.changes} | {name: Change(name=name, change=change)}
        self.changes[:] = changes.values()

    def doubt(self, reason: str) -> None:
        """Note a reason why the result may be wrong that no comparison can show. The verdict is then `inconclusive`."""
        if reason not in self.doubts:
            self.doubts.append(reason)
            self._note_if_private(reason)

    def doubt_processing(self, reason: str) -> None:
        """A doubt about the steps around the model, which matters only where a bundle holds them."""
        if self.ships_processing:
            self.doubt(reason)
        else:
            self.warn(reason)

    def doubt_samples(self, reason: str) -> None:
        """A sign that samples are unlike the model's real inputs. A comparison in float holds on any input."""
        options = self.options
        if options.labels or {options.precision, options.recipe} - {None, "fp32", "fp16"}:
            self.doubt(reason)
        else:
            self.warn(reason)

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)
            self._note_if_private(warning)

    def _note_if_private(self, sentence: str) -> None:
        if self.reads_user_data:
            self.private.sentences.add(sentence)


@contextmanager
def temporary_job(target: str, options: Options, *, static_shapes: bool = False) -> Iterator[Job]:
    """A job for a command that writes no bundle."""
    with TemporaryDirectory(prefix="onnxport-") as scratch, ExitStack() as resources:
        yield Job(target, options, Path(scratch), static_shapes, resources=resources)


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
