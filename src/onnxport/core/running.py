"""Ways to run a model. Sources offer references, targets offer candidates, and the verifier pairs them."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from onnxport.core.manifest import WHOLE_MODEL
from onnxport.core.messages import with_progress
from onnxport.core.model import Model
from onnxport.core.parallel import parallel_map, trimming_heap
from onnxport.precision import Precision
from onnxport.processing import Array, Key, Tensors
from onnxport.program import Program
from onnxport.program.ports import Interface
from onnxport.program.statements import execute, statements_of

RowLayout = tuple[int, int]
"""How many leading axes of an output count separate lists, as a batch does, and which axis holds the rows of a list."""

T = TypeVar("T")
Run = Callable[[Tensors], Tensors]
HalfFormat = Literal["fp16", "bf16"]


@dataclass(frozen=True)
class RowPool:
    """The rows that a ranked output can have for one sample, when rounding decides its ties."""

    layouts: dict[Key, RowLayout]
    rows: Array
    """[P, 1 + C]: the number of the row's list, and then its values in all the outputs of `layouts`."""
    identities: Array
    """[P]. Variants of one row have the same."""
    orders: Array
    """[runs, most rows]: the identities that each run gave, in order, and then -1. The first run has no noise."""
    others: dict[Key, Array]
    """Each run's value of the outputs that follow the ranking and have no rows, such as a count."""
    is_complete: bool
    """False if so many rows tie that the last runs still brought new ones."""


@dataclass(frozen=True)
class Sample:
    """One input for each port, by `Port.key`, as it is before any processing step."""

    name: str
    content: Tensors | Callable[[], Tensors]
    """A function reads the values anew each time, so that a large set stays out of memory."""
    generated: bool = False
    """Whether onnxport made it. Such a sample is dropped if the source cannot run it."""
    extreme: bool = False
    """Whether it is outside the range that the model is meant for. Such a sample is only compared in fp32."""
    nudged: Tensors | None = None
    """The values a rounding step away. If the source answers these differently, the sample is dropped."""
    file: Path | None = None
    joined: bool = False
    """Whether it only repeats other samples, so that it makes no figure more certain."""
    seconds: float | None = None
    """For a frame of the video `file`, its time from the start. Frames that are close in time are nearly copies."""

    @property
    def values(self) -> Tensors:
        return self.content() if callable(self.content) else self.content


def evenly(items: Sequence[T], max_count: int) -> list[T]:
    """Return up to `max_count` of the items, at even steps."""
    count = min(len(items), max_count)
    return [items[index * len(items) // count] for index in range(count)]


@dataclass(frozen=True)
class Runner:
    """A model in a runtime. `open` loads the model and frees it afterwards. Both it and the run raise `RunError`."""

    runtime: str
    open: Callable[[], AbstractContextManager[Run]]
    concurrent: bool = False
    """Whether several threads may run samples at once."""

    def each(self, doing: str, work: Callable[[Run, Sample], T], samples: Sequence[Sample]) -> Generator[T, None, None]:
        """Load the model, and yield `work(run, sample)` for each sample, on all cores where that is possible.

        `doing` is the progress message.
        """
        with (
            self.open() as run,
            closing(parallel_map(partial(work, run), samples, concurrent=self.concurrent)) as results,
        ):
            for _ in trimming_heap(with_progress(doing, samples)):
                yield next(results)

    def through(self, interface: Interface) -> "Runner":
        """Return this runner with the pre- and postprocessing steps of `interface` around it."""
        return program_runner(Program.chain({WHOLE_MODEL: interface}), {WHOLE_MODEL: self})


def program_runner(program: Program, runners: Mapping[str, Runner]) -> Runner:
    """A runner for the whole program, as far as the source's own outputs. `runners` has one for each network."""
    statements = statements_of(program)
    result_keys: list[Key] = []
    for port in program.interface.outputs:
        result_keys += [key for key in (port.key, port.labels_key, port.scores_key) if key]

    @contextmanager
    def open_all() -> Iterator[Run]:
        with ExitStack() as stack:
            runs = {name: stack.enter_context(runners[name].open()) for name in program.order}

            def run(values: Tensors) -> Tensors:
                known = execute(statements, values, lambda name, feeds: runs[name](feeds))
                return {key: known[key] for key in result_keys if key in known}

            yield run

    runtimes = dict.fromkeys(runners[name].runtime for name in program.order)
    return Runner(", then ".join(runtimes), open_all, all(runners[name].concurrent for name in program.order))


class Rankings(Protocol):
    """A source's outputs whose rows a TopK or an NMS chooses, and what rounding can do to those."""

    @property
    def groups(self) -> list[list[str]]:
        """The keys of the outputs that share each ranking."""

    def pools(self, sample: Sample, group: int, limit: float) -> Iterator[RowPool]:
        """Yield the rows that ranking number `group` can give when the scores move by `limit` of their size.

        Each pool is fuller than the one before.
        """


@dataclass(frozen=True)
class Reference:
    """A part of the source that can be compared: its samples, and the original that gives the right outputs."""

    samples: Callable[[], list[Sample]]
    runner: Runner | None
    """None when the source's framework is missing: candidates still run, but stay `unchecked`."""
    part: str = WHOLE_MODEL
    interface: Interface = field(default_factory=lambda: Interface(inputs=[], outputs=[]))
    """The ports that the runner has, where they say more than their names."""
    fixed_outputs: frozenset[str] = frozenset()
    """Outputs that do not depend on the input values by construction, such as anchors or lengths."""
    graph: Model | None = None
    """The same computation as one graph, before any pass, to measure what rounding does to it."""
    half_outputs: Mapping[str, HalfFormat] = field(default_factory=dict)
    """Outputs that the source computes in 16 bits. The verifier fills in this and `rankings` from `graph`."""
    rankings: Rankings | None = None
    mixes_rows: bool = False
    """Whether layers follow a ranking, as in RT-DETR, so that one tie changes every row."""
    is_baseline: bool = False
    """Whether the runner is our own fp32 build, which was itself compared with the source."""
    is_bundle: bool = False
    """Whether the runner is the bundle on this machine, which stands in for the source against a device."""

    @property
    def coarsest_format(self) -> HalfFormat | None:
        """The format with the fewest bits among `half_outputs`."""
        formats = set(self.half_outputs.values())
        return "bf16" if "bf16" in formats else next(iter(formats), None)


class Requirement(Enum):
    """What a candidate must do for the export to pass. Whatever else goes wrong with it becomes a warning."""

    AGREES = auto()
    MEETS_THRESHOLD = auto()
    """It differs from the source by design. It must run, and must agree only under a threshold on real samples."""
    NOTHING = auto()


@dataclass(frozen=True)
class Candidate:
    """A written file in a runtime. It is compared with the reference for the same part."""

    file: str
    runner: Runner
    precision: Precision = Precision.FP32
    part: str = WHOLE_MODEL
    interface: Interface = field(default_factory=lambda: Interface(inputs=[], outputs=[]))
    requirement: Requirement = Requirement.AGREES
    note: str = ""
    """What this check cannot show, or what to do when it disagrees."""
    max_samples: int | None = None
    """A limit for a slow runtime, which comes after a quicker candidate that takes all the samples."""
    is_compiled: bool = False
    """Whether the file holds no graph to look into, although its suffix may be .onnx."""
    step: "Candidate | None" = None
    """For a model with state, the same file for a single step."""


@dataclass(frozen=True)
class SampleResult:
    """One sample of the check of `file` in `runtime`, with both sides' outputs, kept for the report."""

    part: str
    file: str
    runtime: str
    sample: Sample
    expected: Tensors
    actual: Tensors
    failed: bool
