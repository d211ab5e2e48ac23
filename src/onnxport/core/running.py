"""Ways to run a model. Sources offer probes, targets offer candidates, and the verifier pairs them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from onnxport.core.interface import Interface, Task
from onnxport.core.options import Precision
from onnxport.core.steps import Array, apply_steps

Tensors = dict[str, Array]
Run = Callable[[Tensors], Tensors]
WHOLE_MODEL = "model"


@dataclass(frozen=True)
class Sample:
    """One input for each port, by `Port.key`, as it is before any host step."""

    name: str
    values: Tensors
    generated: bool = False
    """Made by us, so it is dropped if the source cannot run it."""
    extreme: bool = False
    """Outside the range that the model is meant for, so only fair in fp32."""
    nudged: Tensors | None = None
    """The values a rounding step away. If the source answers these differently, the sample is dropped."""


@dataclass(frozen=True)
class Runner:
    """`open` loads the model and frees it afterwards. It and the run raise `RunError`."""

    runtime: str
    open: Callable[[], AbstractContextManager[Run]]

    def through(self, interface: Interface) -> "Runner":
        """The same runner as the caller sees it: with the host steps on both sides.

        An output whose steps go on to labels gives two results: the scores under `key`, and the labels under
        `labels_key`. A source that makes labels in its own way hands them in under that key, to be held against ours.
        """

        @contextmanager
        def open_with_steps() -> Iterator[Run]:
            with self.open() as run:

                def run_with_steps(values: Tensors) -> Tensors:
                    results = run({p.name: apply_steps(p.preprocess, values[p.key]) for p in interface.inputs})
                    present = [port for port in interface.outputs if port.name in results]
                    answers = {port.key: apply_steps(port.score_steps, results[port.name]) for port in present}
                    answers |= {p.labels_key: results[p.labels_key] for p in present if p.labels_key in results}
                    return with_labels(answers, interface, values)

                yield run_with_steps

        return Runner(self.runtime, open_with_steps)


def with_labels(results: Tensors, interface: Interface, values: Tensors) -> Tensors:
    """`results` with the labels that it lacks. `values` are the inputs, whose size an open resize takes."""
    results = dict(results)
    for port in interface.outputs:
        if port.label_steps and port.labels_key not in results and np.ndim(results.get(port.key, 0)) == 4:
            first = interface.inputs[0]
            shape = values[first.key].shape
            labels = results[port.key]
            for step in port.label_steps:
                labels = step.for_input(*(shape[1:3] if first.kind == "image" else shape[2:])).apply(labels)
            results[port.labels_key] = labels
    return results


@dataclass(frozen=True)
class Probe:
    """A part of the source that can be compared: its inputs, and the original that gives the answers."""

    samples: Callable[[], list[Sample]]
    reference: Runner | None
    """None when the source's framework is missing: candidates still run, but stay `unchecked`."""
    subject: str = WHOLE_MODEL
    tasks: Mapping[str, Task] = field(default_factory=dict)
    fixed_outputs: frozenset[str] = frozenset()
    """Outputs that do not depend on the input values by construction, such as anchors or lengths."""


@dataclass(frozen=True)
class Candidate:
    """A written file in a runtime. It is compared with every probe of the same subject."""

    file: str
    runner: Runner
    precision: Precision = "fp32"
    subject: str = WHOLE_MODEL
    tasks: Mapping[str, Task] = field(default_factory=dict)
    must: Literal["agree", "run", "nothing"] = "agree"
    """What decides the verdict. Whatever else goes wrong becomes a warning."""
    note: str = ""
    """What this check cannot show, or what to do when it disagrees."""


def tasks_of(interface: Interface) -> dict[str, Task]:
    labels: dict[str, Task] = {port.labels_key: "labels" for port in interface.outputs if port.label_steps}
    return {port.key: port.task for port in interface.outputs if port.task} | labels
