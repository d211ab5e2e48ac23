"""A bundle's program as a device runs it: with the device's runtimes, from the user's input to the answer."""

import math
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from onnxport.core.gallery import measured_threshold
from onnxport.core.manifest import WHOLE_MODEL, Manifest
from onnxport.core.target import Runtime
from onnxport.data.points import grid_step
from onnxport.processing import Array, Call, Key, Normalize, Step
from onnxport.processing.points import Pillarize
from onnxport.program import Input, Interface, Program
from onnxport.program.answers import label_calls, size_calls
from onnxport.program.application import FINDER, READER
from onnxport.program.statements import Loop, RunNetwork, Statement, feed_statements, statements_of
from onnxport.tasks import FALLBACK, find_task
from onnxport.tasks.choice import task_of_bundle
from onnxport.tasks.parts import Printer, Task, Wrapping
from onnxport.tasks.regions.application import ApplicationTask


@dataclass(frozen=True)
class Routine:
    """Statements that become one function of the generated code."""

    takes: Sequence[Key]
    body: Sequence[Statement]
    gives: Sequence[Key]


@dataclass(frozen=True)
class Feeding:
    """What lets a model with state take its stream in pieces."""

    fresh: Routine
    """Gives the state at the start of a stream."""
    piece: Routine
    """Takes the inputs and then the state. Gives the outputs of each step, and then the new state."""

    @property
    def output_count(self) -> int:
        return len(self.piece.gives) - len(self.fresh.gives)


@dataclass(frozen=True)
class GallerySettings:
    """What ties a gallery to one build."""

    size: int
    """The number of values in an embedding."""
    threshold: float | None
    build: str
    files: Mapping[str, str]
    """The SHA-256 of each file of that build which the device loads."""


@dataclass(frozen=True)
class Deployment:
    """All that the generators need to print a bundle's program."""

    program: Program
    """The program, with the files and the ports that the runtimes take."""
    runtimes: Mapping[str, Runtime]
    """The runtime of each network that the program runs, in order."""
    task: Task
    printer: Printer
    classes: list[str]
    answer: Routine
    """From `inputs` to the results. The first result is the answer."""
    infer: Routine | None
    """The model as a function, where `answer` hands it to a step under the name `INFER`."""
    check: Routine
    """From a stored sample to what `verify --device-outputs` reads."""
    stored_prefix: str
    stored_role: str
    processing_sha256: str
    """That of the manifest. It is empty for a bundle that has none."""
    stages: Mapping[str, "Deployment"] = field(default_factory=dict)
    """In an application, the networks of `program` stand for these. Each becomes a function of its own."""
    gallery: GallerySettings | None = None
    feeding: Feeding | None = None

    @property
    def networks(self) -> dict[str, Interface]:
        """The files that the runtimes load, in the order of the numbers that generated code gives them."""
        if not self.stages:
            return self.program.running
        return {file: ports for stage in self.stages.values() for file, ports in stage.networks.items()}

    @property
    def inputs(self) -> list[Input]:
        """One port for each file or array that the user gives."""
        return _distinct_inputs(self.program.interface)

    @property
    def distinct_runtimes(self) -> list[Runtime]:
        return list({runtime.source: runtime for runtime in self.runtimes.values()}.values())

    @property
    def steps(self) -> list[Step]:
        """Every processing step of the program."""
        wrapping = self.task.wrapping(self.program.interface)
        steps: list[Step] = list(wrapping.steps) if wrapping else []
        steps += [step for stage in self.stages.values() for step in stage.steps]
        for interface in self.program.running.values():
            steps += [step for port in interface.inputs for step in port.preprocess]
            steps += [step for port in interface.outputs for step in port.postprocess]
            steps += interface.postprocess
        return steps

    def position_of(self, run: RunNetwork) -> int:
        """Return the number that generated code gives this network."""
        return list(self.networks).index(run.network)


def deployment_of(manifest: Manifest, runtimes: Mapping[str, Runtime], folder: str = "") -> Deployment:
    """Return a bundle's program as a device runs it. `runtimes` has one for each file that the program runs.

    `folder` is that of a stage, within its application.
    """
    program = manifest.program.with_networks(
        {file: each.interface for file, each in runtimes.items() if each.interface}
    )
    names = {file: posixpath.join(folder, runtime.file or file) for file, runtime in runtimes.items()}
    program = Program(networks=program.running, body=program.body).renamed(names.__getitem__)
    interface = program.interface
    task = find_task(task_of_bundle(manifest, interface).name).for_interface(interface)
    answer_port = task.head.answer(interface)

    keys = [port.key for port in _distinct_inputs(interface)]
    statements = _with_bounds(statements_of(program), program)
    if wrapping := task.wrapping(interface):
        answer, infer = _wrapped_routines(keys, statements, wrapping)
    else:
        answer = _answer_routine(keys, statements, interface, answer_port.key if answer_port else None)
        infer = None

    # Stored pillars have lost their cells, so their cloud is stored too.
    if isinstance(grid_step(interface.inputs), Pillarize):
        role = "original"
        check = Routine(keys, statements, [port.key for port in interface.outputs])
    else:
        role = "input"
        check = _from_stored_inputs(program, manifest)
    part = next(iter(runtimes.values())).part
    has_answer = answer_port is not None or bool(interface.postprocess)
    return Deployment(
        program=program,
        runtimes={names[file]: runtime for file, runtime in runtimes.items()},
        task=task,
        printer=(task.printer if has_answer else None) or _values_printer(),
        classes=(answer_port or interface.outputs[0]).classes or [],
        answer=answer,
        infer=infer,
        check=check,
        stored_prefix="" if part == WHOLE_MODEL else f"{part}.",
        stored_role=role,
        processing_sha256=manifest.processing_sha256,
        feeding=_feeding(program, keys) if program.stream else None,
    )


def _feeding(program: Program, keys: list[str]) -> Feeding:
    fresh, piece = feed_statements(program)
    state = [call.gives[0] for call in fresh]
    outputs = [port.key for port in program.interface.outputs]
    return Feeding(Routine([], fresh, state), Routine([*keys, *state], piece, [*outputs, *state]))


def application_deployment(manifest: Manifest, stages: Mapping[str, Deployment]) -> Deployment:
    """Return an application's program as a device runs it. `stages` has the deployment of each stage."""
    program, first, last = manifest.program, stages[FINDER], stages[READER]
    task = ApplicationTask.of(program, first.task, last.task)
    # A data set among the application's samples may have named the classes, which the stage's own export never saw.
    first = replace(first, classes=task.region_port.classes or [])
    stages = {FINDER: first, READER: last}
    interface = program.interface
    answer = Routine([interface.inputs[0].key], statements_of(program), [port.key for port in interface.outputs])
    return Deployment(
        program=program,
        runtimes={file: runtime for stage in stages.values() for file, runtime in stage.runtimes.items()},
        task=task,
        printer=task.printer_from(first.printer, last.printer),
        classes=first.classes,
        answer=answer,
        infer=None,
        check=answer,
        stored_prefix="",
        stored_role="input",
        processing_sha256=manifest.processing_sha256,
        stages=stages,
        gallery=_gallery_settings(manifest, task, stages),
    )


def _gallery_settings(
    manifest: Manifest, task: ApplicationTask, stages: Mapping[str, Deployment]
) -> GallerySettings | None:
    build = manifest.application.build if manifest.application else None
    if not build or not task.gives_embeddings or task.port.dtype not in ("float32", "float16"):
        return None
    shape = [int(size or 1) for size in task.port.shape or []]
    # A file that the user compiles from the bundle's has no known hash.
    as_they_are = [name for name, stage in stages.items() if not any(each.file for each in stage.runtimes.values())]
    files = [file for file in manifest.target.device_files if file.partition("/")[0] in as_they_are]
    return GallerySettings(
        size=math.prod(shape[1:] or shape),
        threshold=measured_threshold(manifest),
        build=build,
        files={file: manifest.files[file].sha256 for file in files},
    )


def _values_printer() -> Printer:
    printer = find_task(FALLBACK).printer
    assert printer is not None
    return printer


def _distinct_inputs(interface: Interface) -> list[Input]:
    return list({port.key: port for port in interface.inputs}.values())


def _answer_routine(
    keys: list[str], statements: list[Statement], interface: Interface, answer_key: str | None
) -> Routine:
    labels = [call for port in interface.outputs for call in label_calls(port)]
    body = [*size_calls(interface), *statements, *labels, *interface.answer_calls]
    if interface.postprocess:
        return Routine(keys, body, interface.answer_calls[-1].gives)
    answer_first = sorted(interface.outputs, key=lambda port: port.key != answer_key)
    return Routine(keys, body, [port.labels_key if port.label_steps else port.key for port in answer_first])


def _wrapped_routines(keys: list[str], statements: list[Statement], wrapping: Wrapping) -> tuple[Routine, Routine]:
    """Return the routine that gives the answer, and the one that it calls for each pass of the model."""
    answer = Routine(keys, wrapping.calls, wrapping.calls[-1].gives)
    return answer, Routine(keys[:1], [*statements, *wrapping.inside], [wrapping.output.key])


def _with_bounds(statements: Sequence[Statement], program: Program) -> list[Statement]:
    """Return the statements, with a test of each bounded dimension before the network that takes it."""
    found: list[Statement] = []
    for statement in statements:
        if isinstance(statement, Loop):
            statement = replace(statement, body=_with_bounds(statement.body, program))
        elif isinstance(statement, RunNetwork):
            for port in program.networks[statement.network].inputs:
                found += _bound_calls(port, statement.inputs[port.name])
        found.append(statement)
    return found


def _bound_calls(port: Input, value: Key) -> Iterator[Call]:
    for axis, name in enumerate(port.shape or []):
        if bound := port.bounds.get(str(name)):
            yield Call(require_size, (value,), (value,), {"axis": axis, "least": bound.min or 0, "most": bound.max})


def _from_stored_inputs(program: Program, manifest: Manifest) -> Routine:
    """Return the routine for stored inputs. It leaves out the preprocessing, which those have been through."""
    interface = program.interface
    stored_ports = {port.name: port for port in manifest.program.interface.inputs}
    undoing: list[Statement] = []
    for port in interface.inputs:
        stored = stored_ports.get(port.name)
        if port.absorbed and stored and not stored.absorbed:
            step = next((each for each in port.absorbed if isinstance(each, Normalize)), Normalize(mean=[0], std=[1]))
            settings = step.settings() | {"layout": stored.layout}
            undoing.append(Call(restore_pixels, (port.name,), (port.name,), settings))

    bare = {}
    for name, network in program.running.items():
        inputs = [Input(name=port.name) if port in interface.inputs else port for port in network.inputs]
        bare[name] = network.model_copy(update={"inputs": inputs})
    without_preprocessing = program.with_networks(bare)
    statements = _with_bounds(statements_of(without_preprocessing), without_preprocessing)
    return Routine([port.name for port in interface.inputs], undoing + statements, [p.key for p in interface.outputs])


# These two are copied into generated programs, so they follow the rules of a step's function.
def require_size(value: Array, axis: int, least: int, most: int | None) -> Array:
    """Return the value, or raise if its size along `axis` is outside the bounds, where a runtime answers wrongly."""
    if not least <= value.shape[axis] <= (most or value.shape[axis]):
        bounds = f"from {least} to {most}" if most else f"at least {least}"
        raise ValueError(f"Axis {axis} of the input is {value.shape[axis]}, and must be {bounds}. Resize the input.")
    return value


def restore_pixels(tensor: Array, mean: list[float], std: list[float], layout: str) -> Array:
    """Undo the normalisation of a stored sample, for a device that normalises its pixels itself."""
    pixels = tensor.transpose(0, 2, 3, 1) if layout == "NCHW" else tensor
    return np.asarray(np.rint(pixels * np.array(std) + np.array(mean)).clip(0, 255), np.uint8)
