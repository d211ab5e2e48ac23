"""What a target is, and what it builds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from onnxport.core.cost import Cost
from onnxport.core.findings import Finding, Findings
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model, ModelKind
from onnxport.core.options import Precision
from onnxport.core.running import WHOLE_MODEL, Candidate, Sample
from onnxport.core.stages import joined
from onnxport.program.ports import Interface

Language = Literal["python", "c"]


@dataclass
class Artifacts:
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
    build: Callable[[Path], Artifacts | None]
    """Writes into the folder. None means that it would add nothing to the schemes around it."""
    mixed: bool = False
    """Not wholly in its precision, so only `auto` tries it."""


@dataclass(frozen=True)
class QuantizationPlan:
    schemes: Sequence[Scheme]
    """From the smallest to the safest."""
    baseline: Callable[[Path], Artifacts] | None = None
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
    installed_version: Callable[[str], str | None]
    """That of a package in its environment."""
    other_packages: tuple[str, ...] = ()
    """Those of that environment whose versions a manifest records too."""


@dataclass(frozen=True)
class Runtime:
    """How the program that `onnxport code` writes runs one file of a bundle."""

    source: Path
    """The runtime's calls, copied into the program as they are. `onnxruntime_network.py` and `.c` show the form."""
    title: str
    """Its name, with the versions that the calls fit."""
    needs: str = ""
    """In Python, the packages to install. In C, the lines of the Makefile that find the headers and the library."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """In Python, keyword arguments of `Network`. In C, macros, with their names in capitals."""
    note: str = ""
    """What the user must do first, and what has not been tried."""
    file: str | None = None
    """What it loads, where the user still has to make that from the bundle's file."""
    interface: Interface | None = None
    """Where it takes over host steps that the manifest lists, or drives several files as one."""
    part: str = WHOLE_MODEL
    """That of the stored samples which it can run."""


class Symbol(str):
    """A setting that C gets without quotes, such as a name from the vendor's header."""


RuntimesByLanguage = Mapping[Language, Callable[[Manifest, str], Runtime]]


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
    build: Callable[[Model, Job, Path], Artifacts]
    """Writes the target's files into the folder. Raises `RunError` if the target cannot take the model."""
    reopen: Callable[[Path, Manifest, Job], list[Candidate]]
    """Ways to run the files of a bundle that was written earlier."""
    rebuild: Callable[[Path, Manifest, Job], Candidate] | None = None
    """For a main file that no PC can load: the same build again, in a simulator. Raises where it cannot."""
    side_files: Callable[[Manifest], Iterable[str]] = lambda manifest: ()
    """What the device loads beside the manifest's chain and its ONNX external data, such as weights or tokens."""
    static_shapes: bool = False
    lacking_operators: frozenset[str] = frozenset()
    """Those of a detector's tail that it cannot run in any precision. Such a tail is cut off."""
    quantization: Callable[[Model, Job, Sequence[Sample]], QuantizationPlan] | None = None
    """Its other number formats. The list of calibration samples is filled before any scheme is built."""
    calibrates: bool = True
    check: Callable[[Path, Job], Findings] | None = None
    """Holds an ONNX file, as it is, against what one chip takes."""
    explain_difference: Callable[[Model, Job, Sample], str | None] | None = None
    """For a right graph whose build is wrong on this sample: sentences that name the node, if it can be found."""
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
    code: RuntimesByLanguage = field(default_factory=dict)
    """For each language that it has, the runtime of a file in the manifest's chain. Raises where none fits."""
