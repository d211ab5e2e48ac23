"""What a target is, and what it builds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from onnxport.core.cost import Cost
from onnxport.core.findings import Finding, Findings
from onnxport.core.interface import Interface
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model, ModelKind
from onnxport.core.options import Precision
from onnxport.core.running import Candidate, Sample
from onnxport.core.stages import joined


@dataclass
class Built:
    main_file: str
    interface: Interface
    candidates: list[Candidate]
    other_parts: dict[str, Interface] = field(default_factory=dict)
    """The files that hold the rest of the model, such as a transducer's decoder."""
    equivalents: dict[str, Interface] = field(default_factory=dict)
    """Files that hold the same model in another form, such as the ONNX file that a .rknn was built from."""
    stages: list[str] = field(default_factory=list)
    """For a chain: its files in the order in which they run, with their host steps between them."""
    details: BaseModel | None = None
    """Further keys for the manifest's `target`."""
    versions: dict[str, str] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    """What the caller must know beyond the host steps, such as the call that loads the bundle."""
    weight_files: list[str] = field(default_factory=list)
    precision: Precision | None = None
    """Where the model decided it, as one that is quantised already does."""
    cost: Cost | None = None

    @property
    def model_files(self) -> list[str]:
        """The files that go to the device."""
        return [self.main_file, *self.other_parts, *self.weight_files]

    @property
    def ends(self) -> Interface:
        """What the caller feeds and reads."""
        return joined([self.other_parts.get(file, self.interface) for file in self.stages or [self.main_file]])


@dataclass(frozen=True)
class Scheme:
    """One way to quantise a model. The command line and the manifest call it a recipe."""

    name: str
    precision: Precision
    build: Callable[[Path], Built | None]
    """Writes into the folder. None means that it would add nothing to the schemes around it."""
    mixed: bool = False
    """Not wholly in its precision, so only `auto` tries it."""


@dataclass(frozen=True)
class QuantizationPlan:
    schemes: Sequence[Scheme]
    """From the smallest to the safest."""
    baseline: Callable[[Path], Built] | None = None
    """Builds what the schemes are judged against, where that is not the source. It is held to the source first."""
    more_samples: Callable[[Sequence[Sample]], list[Sample]] = lambda samples: []
    """Harder cases for the comparison with the baseline, made from a reference's samples."""


@dataclass(frozen=True)
class Toolchain:
    """A vendor's package that `onnxport setup` installs into an environment of its own."""

    package: str
    versions: tuple[str, ...]
    """The first is the default."""
    licence: str
    install: Callable[[str, bool], Path]
    """Takes a version and whether to install it again. Makes it the one in use, and returns its Python."""
    installed_version: Callable[[], str]


@dataclass(frozen=True)
class Snippet:
    """Code that runs a bundle in the target's own runtime, free of onnxport."""

    title: str
    code: str
    note: str = ""
    language: str = "python"


def _no_check(job: Job) -> None:
    """Every combination of this target's options is valid."""


@dataclass(frozen=True)
class Target:
    name: str
    accepts: tuple[ModelKind, ...]
    """The first is the one that it is made for."""
    options: frozenset[str]
    precisions: tuple[Precision, ...]
    """The first is the default."""
    passes: Callable[[Job], Iterable[Pass]]
    """Each pass has run by the time that the next is asked for."""
    build: Callable[[Model, Job, Path], Built]
    """Writes the target's files into the folder. Raises `RunError` if the target cannot take the model."""
    reopen: Callable[[Path, Manifest, Job], list[Candidate]]
    """Ways to run the files of a bundle that was written earlier."""
    rebuild: Callable[[Path, Manifest, Job], Candidate] | None = None
    """For a main file that no PC can load: the same build again, in a simulator. Raises where it cannot."""
    static_shapes: bool = False
    quantization: Callable[[Model, Job, Sequence[Sample]], QuantizationPlan] | None = None
    """Its other number formats. The list of calibration samples is filled before any scheme is built."""
    calibrates: bool = True
    check: Callable[[Path, Job], Findings] | None = None
    """Holds an ONNX file, as it is, against what one chip takes."""
    check_options: Callable[[Job], None] = _no_check
    """Runs before the source is loaded, so that a bad option or a missing toolchain costs no time."""
    missing: Callable[[], list[Missing]] = list
    toolchain: Toolchain | None = None
    checked_in: str = ""
    """What runs its files on a PC, for the table of routes."""
    caveats: tuple[str, ...] = ()
    """What its checks on a PC leave unchecked."""
    findings: Callable[[Manifest], list[Finding]] = lambda manifest: []
    """What the device will refuse in a bundle, or run slowly."""
    code: Callable[[Manifest], list[Snippet]] = lambda manifest: []
    """The first is the one to start from."""
