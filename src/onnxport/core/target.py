"""What a target is, and what it builds."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from pydantic import BaseModel

from onnxport.core.board import Board, Library
from onnxport.core.job import Job, Missing, Pass
from onnxport.core.manifest import WHOLE_MODEL, Manifest, processing_digest
from onnxport.core.model import Model, ModelKind
from onnxport.core.records import Cost, Finding, Findings, Quantization
from onnxport.core.running import Candidate, Sample
from onnxport.errors import OnnxportError
from onnxport.options.dense import ShapeOptions
from onnxport.options.targets import TargetOptions
from onnxport.precision import Precision
from onnxport.program import Program
from onnxport.program.ports import Interface

Language = Literal["python", "c"]
AnyOptions = TypeVar("AnyOptions", bound=TargetOptions)


@dataclass
class Artifacts:
    """The files that a target wrote."""

    program: Program
    """With a network for each model file, by the name of the file."""
    main_file: str
    device_files: list[str]
    """The files that go to the device, and so into a pack."""
    candidates: list[Candidate]
    details: BaseModel | None = None
    """Further keys for the manifest's `target`."""
    versions: dict[str, str] = field(default_factory=dict)
    advice: list[str] = field(default_factory=list)
    """What the caller must know beyond the processing steps, such as the call that loads the bundle."""
    precision: Precision | None = None
    """Where the model decided it, as one that is quantised already does."""
    cost: Cost | None = None
    quantization: Quantization | None = None


@dataclass(frozen=True)
class Scheme:
    """One way to quantise a model. The flag --recipe and the manifest's `recipe` name one."""

    name: str
    precision: Precision
    build: Callable[[Path, Sequence[Sample]], Artifacts | None]
    """Takes the folder to write into and the calibration samples. None means that other schemes do as well."""
    mixed: bool = False
    """Not wholly in its precision, so only `auto` tries it."""
    on_request: bool = False
    """Only --recipe builds it."""


@dataclass(frozen=True)
class MixedSchemes:
    """The schemes `int8-keep-N`, which leave N layers in a wider format. The search chooses N without building."""

    precision: Precision
    scheme: Callable[[int], Scheme]
    counts: Callable[[Sequence[Sample]], list[int]]
    """Takes the calibration samples, and gives the values of N that are worth a try, in rising order."""
    simulated: Callable[[int, Sequence[Sample]], Candidate]
    """Takes N and the calibration samples, and gives the QDQ graph in onnxruntime."""

    @staticmethod
    def name_of(precision: Precision, count: int | str) -> str:
        return f"{precision}-keep-{count}"

    @property
    def name(self) -> str:
        return self.name_of(self.precision, "N")

    def named(self, name: str) -> Scheme | None:
        """Return the scheme of this name, or None if it is not one of these."""
        match = re.fullmatch(self.name_of(self.precision, "([1-9][0-9]{0,5})"), name)
        return self.scheme(int(match[1])) if match else None


@dataclass(frozen=True)
class QuantizationPlan:
    schemes: Sequence[Scheme | MixedSchemes]
    """From the smallest to the safest."""
    baseline: Callable[[Path], Artifacts] | None = None
    """Builds what the schemes are compared with, where that is not the source. It is held to the source first."""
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
    """Where it takes over processing steps that the manifest lists, or drives several files as one."""
    part: str = WHOLE_MODEL
    """That of the stored samples which it can run."""
    cmake: str = ""
    """In C, the lines of CMakeLists.txt that find the headers and the library, usually a call of `link_runtime`."""
    library: Library | None = None
    """In C, what it links with. Without one, `verify --on` cannot build it."""
    module: str = ""
    """In Python, what it imports."""


class Symbol(str):
    """A setting that C gets without quotes, such as a name from the vendor's header."""


RuntimesByLanguage = Mapping[Language, Callable[[Manifest, str], Runtime]]


class Target(ABC, Generic[AnyOptions]):
    """A runtime to export for. A subclass implements `compile` and `load`, and overrides what else it has."""

    name: ClassVar[str]
    options: type[AnyOptions]
    accepts: ClassVar[tuple[ModelKind, ...]] = (ModelKind.DENSE,)
    """The first is the one that it is made for."""
    static_shapes: ClassVar[bool] = False
    """Whether every dimension of the inputs must be fixed."""
    lacking_operators: ClassVar[frozenset[str]] = frozenset()
    """Those of a detector's tail that it cannot run in any precision. Such a tail is cut off."""
    calibrates: ClassVar[bool] = True
    """Whether its quantisation schemes need calibration samples."""
    is_quantized_later: ClassVar[bool] = False
    """Whether the vendor's tools quantise the float file that it writes."""
    reads_samples: ClassVar[bool] = False
    """Whether `compile` measures something on --samples, so that they matter with --no-verify too."""
    toolchain: ClassVar[Toolchain | None] = None
    checked_in: ClassVar[str] = ""
    """What runs its files on a PC, for the table of routes."""
    caveats: ClassVar[tuple[str, ...]] = ()
    """What its checks on a PC leave unchecked."""
    code: ClassVar[RuntimesByLanguage] = {}
    """For each language that it has, the runtime of a file that the program runs. Raises where none fits."""
    libraries: ClassVar[tuple[str, ...]] = ()
    """The names of the libraries to look for on a board."""

    @property
    def precisions(self) -> tuple[Precision, ...]:
        """Its number formats. The first is the default."""
        return self.options.precisions

    def missing(self) -> list[Missing]:
        """What it needs, and is not installed."""
        return []

    def validate(self, options: AnyOptions) -> None:
        """Raise for options that do not go together, or a missing toolchain. It runs before the source is loaded."""

    def passes(self, options: AnyOptions, job: Job) -> Iterable[Pass]:
        """The rewrites that come before `compile`. Each has run by the time that the next is asked for."""
        return ()

    @abstractmethod
    def compile(self, model: Model, options: AnyOptions, job: Job, folder: Path) -> Artifacts:
        """Write the model into `folder`, in the default precision. Raise `RunError` if the target cannot take it."""

    def quantization_plan(self, model: Model, options: AnyOptions, job: Job) -> QuantizationPlan:
        """The ways to build the model in smaller number formats. It is asked only if `precisions` has several."""
        raise NotImplementedError

    @abstractmethod
    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        """The ways to run a bundle that was written earlier."""

    def side_files(self, manifest: Manifest) -> Iterable[str]:
        """What the device loads beside `Artifacts.device_files`. A new target has no need of this.

        Released manifests do not list the device's files, so the older targets name their weights and tokens here.
        """
        return ()

    def code_digest(self, manifest: Manifest) -> str:
        """The digest of what generated code holds of a bundle, such as its steps or a speech model's language."""
        settings: list[Any] = [self.name]
        one_step = manifest.of_one_step()
        for runtime_of in self.code.values():
            with suppress(OnnxportError):  # Then there is no program in this language.
                settings += [dict(runtime_of(one_step, file).settings) for file in manifest.program.order]
        return processing_digest(manifest.program, settings)

    def findings(self, manifest: Manifest) -> list[Finding]:
        """What the device will refuse in a bundle, or run slowly."""
        return []

    def look_at(self, board: Board, ask: Callable[[str], str]) -> None:
        """Fill in the versions of a board's NPU. `ask` runs a line in its shell, and returns what that prints."""

    def require_board(self, board: Board, manifest: Manifest | None, copy: Callable[[str, str], str]) -> None:
        """Raise if the board cannot run the bundle, or without one, what an export would write now.

        `copy` gives the command that copies a file from here to a path there.
        """

    def explain_difference(self, model: Model, options: AnyOptions, job: Job, sample: Sample) -> str | None:
        """For a right graph whose build is wrong on `sample`: sentences that name the node, if it can be found."""
        return None


class CheckingTarget(Target[AnyOptions]):
    """A target for which `onnxport check` works."""

    @abstractmethod
    def check(self, path: Path, options: AnyOptions, shapes: ShapeOptions, job: Job) -> Findings:
        """Hold an ONNX file, as it is, against what one chip takes."""


class SimulatedTarget(Target[AnyOptions]):
    """A target whose main file no PC can load. Its `load` gives the files that the main one was built from."""

    @abstractmethod
    def rebuild(self, folder: Path, manifest: Manifest, job: Job) -> Candidate:
        """The bundle's build once more, in a simulator. Raises where that is not possible.

        It compiles when its runner is first opened.
        """

    def qdq_candidate(self, folder: Path, manifest: Manifest) -> Candidate | None:
        """The QDQ file that an integer build was compiled from, in onnxruntime. None if the bundle has none."""
        return None
