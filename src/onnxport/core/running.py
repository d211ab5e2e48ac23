"""Ways to run a model. Sources offer references, targets offer candidates, and the verifier pairs them."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, Protocol, TypeVar

from onnxport.core.memory import trimming_heap
from onnxport.core.model import Model
from onnxport.core.options import Precision
from onnxport.core.parallel import in_order
from onnxport.core.progress import with_progress
from onnxport.core.rows import RowPool
from onnxport.core.stages import joined, plan_stages
from onnxport.errors import RunError
from onnxport.processing import Array, run_calls
from onnxport.program.ports import Interface

T = TypeVar("T")
Tensors = dict[str, Array]
Run = Callable[[Tensors], Tensors]
HalfFormat = Literal["fp16", "bf16"]
WHOLE_MODEL, TRANSCRIPTS = "model", "transcripts"
END_TO_END = (WHOLE_MODEL, TRANSCRIPTS)
"""The parts that go from a user's input to the answer. The second is a speech model inside its recogniser."""
FP32_BUILD = "the fp32 build"
"""How the name of a reference starts that is our own fp32 export, and not the source."""


@dataclass(frozen=True)
class Sample:
    """One input for each port, by `Port.key`, as it is before any host step."""

    name: str
    content: Tensors | Callable[[], Tensors]
    """A function reads the values anew each time, so that a large set stays out of memory."""
    generated: bool = False
    """Made by us, so it is dropped if the source cannot run it."""
    extreme: bool = False
    """Outside the range that the model is meant for, so only fair in fp32."""
    nudged: Tensors | None = None
    """The values a rounding step away. If the source answers these differently, the sample is dropped."""
    file: Path | None = None

    @property
    def values(self) -> Tensors:
        return self.content() if callable(self.content) else self.content


@dataclass(frozen=True)
class Runner:
    """`open` loads the model and frees it afterwards. It and the run raise `RunError`."""

    runtime: str
    open: Callable[[], AbstractContextManager[Run]]
    concurrent: bool = False
    """Whether several threads may run samples at once."""

    def each(self, doing: str, work: Callable[[Run, Sample], T], samples: Sequence[Sample]) -> Generator[T, None, None]:
        """Load the model, and do the work for each sample, on all cores where that is possible."""
        with (
            self.open() as run,
            closing(in_order(partial(work, run), samples, concurrent=self.concurrent)) as results,
        ):
            yield from (next(results) for _ in trimming_heap(with_progress(doing, samples)))

    def through(self, interface: Interface) -> "Runner":
        """The same runner as the caller sees it: with the host steps on both sides."""
        return chain([(self, interface)])


def chain(stages: Sequence[tuple[Runner, Interface]]) -> Runner:
    """The stages one after the other, each with its host steps, as far as the source's own outputs.

    A source that makes labels in its own way hands them in under `labels_key`, to be held against ours.
    """
    interfaces = [interface for _, interface in stages]
    plans, ends = plan_stages(interfaces), joined(interfaces).outputs

    def run_all(runs: list[Run], values: Tensors) -> Tensors:
        known, made = dict(values), set[str]()
        for run, plan in zip(runs, plans, strict=True):
            known = run_calls(plan.before, known)
            if lacking := [port for port, name in plan.inputs.items() if name not in known]:
                raise RunError(f"Nothing gives the input {lacking[0]!r} a value.")
            results = run({port: known[name] for port, name in plan.inputs.items()})
            names = plan.outputs | {port.labels_key: port.labels_key for port in ends}
            present = [port for port in names if port in results]
            known |= {names[port]: results[port] for port in present}
            known = run_calls([call for port in present for call in plan.after.get(port, ())], known)
            made |= {names[port] for port in present}
        keys = [port.key for port in ends] + [port.labels_key for port in ends]
        scores = {port.scores_key: results[port.name] for port in ends if port.scores_key and port.name in results}
        return {key: known[key] for key in keys if key in made} | scores

    @contextmanager
    def open_all() -> Iterator[Run]:
        with ExitStack() as stack:
            yield partial(run_all, [stack.enter_context(runner.open()) for runner, _ in stages])

    runtimes = dict.fromkeys(runner.runtime for runner, _ in stages)
    return Runner(", then ".join(runtimes), open_all, all(runner.concurrent for runner, _ in stages))


class Rankings(Protocol):
    """A source's outputs whose rows a TopK or an NMS chooses, and what rounding can do to those."""

    @property
    def groups(self) -> list[list[str]]:
        """The keys of the outputs that share each ranking."""

    def pools(self, sample: Sample, group: int, limit: float) -> Iterator[RowPool]:
        """For scores that move by `limit` of their size. Each is fuller than the one before."""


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


@dataclass(frozen=True)
class Candidate:
    """A written file in a runtime. It is compared with the reference for the same part."""

    file: str
    runner: Runner
    precision: Precision = "fp32"
    part: str = WHOLE_MODEL
    interface: Interface = field(default_factory=lambda: Interface(inputs=[], outputs=[]))
    must: Literal["agree", "run", "nothing"] = "agree"
    """What decides the verdict. Whatever else goes wrong becomes a warning."""
    note: str = ""
    """What this check cannot show, or what to do when it disagrees."""
    most_samples: int | None = None
    """For a slow runtime, after a quicker candidate that takes all the samples."""
    is_compiled: bool = False
    """Whether the file holds no graph to look into, although its suffix may be .onnx."""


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
