"""What onnxport learns of a board, and the result of a check on one. `--json` prints these."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, Field

from onnxport.core.manifest import FileRecord, VerificationResult
from onnxport.processing.base import optional


@dataclass(frozen=True)
class Library:
    """The shared library that a runtime's C code calls."""

    name: str
    """Without "lib" and ".so"."""
    headers: tuple[str, ...]
    """As the code includes them. There are none if it declares the calls itself."""
    variable: str
    """Names the folder with those headers, as in the program's Makefile."""


class Board(BaseModel):
    """Every text in it comes from the board. What the board does not tell is None."""

    address: str
    model: str | None = None
    chip: str | None = None
    """As the device tree names it, without its maker."""
    processor: str | None = None
    """That of its programs, which may have fewer bits than its kernel."""
    kernel: str | None = None
    system: str | None = None
    libc: Literal["glibc", "uClibc", "musl", "bionic"] | None = None
    libc_version: str | None = None
    compiler: str | None = None
    python: str | None = None
    libraries: dict[str, str] = Field(default_factory=dict)
    """The path of each runtime's library that it has, by the library's name."""
    npu_runtime: str | None = None
    npu_driver: str | None = None


class Duration(BaseModel):
    median_ms: float
    p95_ms: float


class Timing(BaseModel):
    """The time of the whole program for one input, after warming up."""

    runs: int
    input: str
    """What was timed, in words."""
    preparation: Duration
    """Until the first network starts."""
    network: Duration
    """In the runtime, with its copies of the inputs and outputs."""
    decoding: Duration
    """The rest, with the steps between networks."""
    total: Duration
    estimated_ms: float | None = None
    """The compiler's estimate for `network`."""


class BoardResult(VerificationResult):
    """The result of `verify --on`."""

    mistakes: list[str] = Field(default_factory=list)
    """The usual mistakes that explain a failure."""
    board: Board
    program: str | None = None
    """How the program got there, and the runtime that it called."""
    step_samples: int = 0
    """The number of samples on which the board's own preparation and decoding were compared with onnxport's."""
    timing: Timing | None = None
    settled: list[str] = optional([])
    """The doubts of the export that this check has removed."""
    files: dict[str, FileRecord] = Field(default_factory=dict)
    """The bundle's files that went to the board."""
    checked_at: str
    report: str | None = None
