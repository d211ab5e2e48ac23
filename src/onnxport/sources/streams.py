"""Reading a dense model as one step of a stream: which inputs are state, and how audio is cut into chunks."""

import math
import re
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from onnxport.core.job import Job
from onnxport.core.model import MAIN, Model
from onnxport.core.running import Runner
from onnxport.data.streams import has_recordings
from onnxport.errors import OnnxportError, RunError, nearest_names
from onnxport.options.dense import DenseOptions, StreamOptions
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.observe import scratch_runner
from onnxport.passes.settings import fix_inputs
from onnxport.processing import Tensors
from onnxport.program import ForEach, Input, Interface, State
from onnxport.program.images import image_layout
from onnxport.program.ports import shape_text
from onnxport.program.program import AudioChunks, Stream
from onnxport.tasks import FALLBACK
from onnxport.tasks.graphs import stated_head

VOICE_ACTIVITY = "voice-activity"
_AUTO = "auto"
_DIRECTIONS = frozenset("in input i prev previous past old last out output o new next n present updated".split())  # noqa: SIM905
_STATE_WORDS = frozenset("state states cache caches hidden cell h c memory context buffer".split())  # noqa: SIM905
_RATE_INPUTS = ("sr", "sample_rate", "sampling_rate")
_SILERO_HOPS = {8000: 256, 16000: 512}


def is_stream(model: Model, options: DenseOptions, job: Job) -> bool:
    """Whether the options or the samples ask for whole sequences. Otherwise a model with state is one step."""
    if options.task_name == VOICE_ACTIVITY and stated_head(model):  # Choosing the task refuses this.
        return False
    if options.select(StreamOptions).given() or options.task_name == VOICE_ACTIVITY:
        return True
    ports = model.interface().inputs
    may_take_audio = all(port.kind == "tensor" for port in ports) and not any(map(image_layout, ports[:1]))
    return may_take_audio and has_recordings([*job.data.samples, *job.data.calibration], job)


def open_stream(model: Model, runner: Runner | None, options: DenseOptions, job: Job) -> tuple[Runner | None, str]:
    """Fix the model's shapes and settings, and give it its loop. Return the source for one step, and the task."""
    interface = model.interface()
    _require_tensors(interface, options)
    pairs = _state_pairs(interface, options.state)
    silero_context = _silero_context(interface)
    asks_for_audio = options.sample_rate or options.chunk or options.context or options.task_name == VOICE_ACTIVITY
    audio = None
    fed = [port for port in interface.inputs if port.key not in pairs]
    if asks_for_audio or has_recordings([*job.data.samples, *job.data.calibration], job):
        rate = _sample_rate(model, options)
        rates = {port.key: str(rate) for port in fed if port.key.lower() in _RATE_INPUTS}
        runner = fix_inputs(model, runner, rates, job)
        fed = [_audio_input([port for port in fed if port.key not in rates], interface, pairs)]
        audio = _chunks(fed[0], rate, options, silero_context)
    elif not pairs or not fed:
        raise _unpaired(fed, interface, pairs)

    shapes = {port.key: _step_shape(port, audio if port in fed else None) for port in model.interface().inputs}
    if change := fix_shapes(model, shapes, job):
        job.record("shape", change)
    _try_a_step(model, runner or scratch_runner(model.onnx, job), pairs)
    state = [State(input=key, output=output) for key, output in pairs.items()]
    over = {port.key: port.key for port in fed}
    model.stream = ForEach(over=over, body=[MAIN], state=state, stream=Stream(shapes=shapes, audio=audio))
    return runner, options.task_name or (FALLBACK if silero_context is None or audio is None else VOICE_ACTIVITY)


def _require_tensors(interface: Interface, options: DenseOptions) -> None:
    if options.task_name not in (None, FALLBACK, VOICE_ACTIVITY) or options.classes:
        raise OnnxportError(
            f"A model that runs over a stream has the task {VOICE_ACTIVITY} or {FALLBACK}, and no classes.",
            "Leave out --task and --classes. Or export a single step, with arrays as its samples.",
        )
    for port in interface.inputs:
        if port.kind != "tensor":
            raise OnnxportError(
                f"Input {port.key!r} takes {port.kind}, and a stream is made of audio or of plain tensors.",
                "Leave out the options for streams, or those for pictures.",
            )
        if port.shape is None:
            raise OnnxportError(f"Input {port.key!r} has no shape.", f"Give it one with --shape {port.key}=SHAPE")


def _state_pairs(interface: Interface, given: list[str]) -> dict[str, str]:
    """Return the output for each input that is state: as --state says, or else where the names say so."""
    inputs, outputs = ([port.key for port in ports] for ports in (interface.inputs, interface.outputs))
    pairs: dict[str, str] = {}
    for entry in given:
        if entry.lower() == _AUTO:
            continue
        key, equals, output = (part.strip() for part in entry.partition("="))
        if not equals:
            raise OnnxportError(f"--state {entry} names no pair.", f"Write --state INPUT=OUTPUT, or --state {_AUTO}.")
        if key not in inputs or output not in outputs:
            name, side, names = (key, "input", inputs) if key not in inputs else (output, "output", outputs)
            hint = f"Name the input first: --state {output}={key}" if key in outputs else nearest_names(name, names)
            raise OnnxportError(f"--state {entry}: the model has no {side} {name!r}.", hint)
        if key in pairs or output in pairs.values():
            raise OnnxportError(f"--state {entry}: one of the two is in another pair too.", "Name each only once.")
        pairs[key] = output
    if pairs and _AUTO not in map(str.lower, given):
        return pairs
    by_name = {}
    for key in inputs:
        alike = [output for output in outputs if _words(output) == _words(key) and output not in pairs.values()]
        is_alone = [*map(_words, inputs)].count(_words(key)) == 1
        if key not in pairs and is_alone and len(alike) == 1 and any(word.isalpha() for word in _words(key)):
            by_name[key] = alike[0]
    floats = [port.key for port in interface.inputs if "float" in str(port.dtype)]
    if all(key in by_name or key in pairs for key in floats):  # One of them is the signal, as audio_in is.
        by_name = {key: output for key, output in by_name.items() if _STATE_WORDS.intersection(_words(key))}
    return pairs | by_name


def _words(name: str) -> list[str]:
    """Split a name, and leave out what says in which direction it goes: stateN and state_in are both [state]."""
    name = re.sub(r"^([hc])_?[n0]$", r"\1", name)
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
    return [word for word in words if word not in _DIRECTIONS]


def is_silero(interface: Interface) -> bool:
    return _silero_context(interface) is not None


def _silero_context(interface: Interface) -> float | None:
    """For a Silero VAD, return its context as a share of the new samples. Version 5 brought one."""
    shapes = {port.key: port.shape or [] for port in interface.inputs if port.key != "sr"}
    ends = {key: (shape[0], shape[-1]) for key, shape in shapes.items() if len(shape) == 3}
    names = [*shapes, *(port.key for port in interface.outputs)]
    if names == ["input", "state", "output", "stateN"] and ends == {"state": (2, 128)}:
        return 1 / 8
    return 0 if names == ["input", "h", "c", "output", "hn", "cn"] and ends == {"h": (2, 64), "c": (2, 64)} else None


def _sample_rate(model: Model, options: DenseOptions) -> int:
    is_known = is_silero(model.interface())
    stated = model.onnx.metadata_props.get("sample_rate", "")
    fixed = [value for key, value in options.constant.items() if key.lower() in _RATE_INPUTS]
    rates = {int(each) for each in (stated, *fixed, str(options.sample_rate)) if each.isdecimal()}
    if len(rates) > 1:
        raise OnnxportError(
            f"The options and the model's metadata give different sample rates: {min(rates)} and {max(rates)}.",
            "Give the rate at which the model was trained, and only with --sample-rate.",
        )
    if is_known and not rates <= _SILERO_HOPS.keys():
        raise OnnxportError(f"Silero VAD takes 8000 or 16000 Hz, and not {min(rates)}.", "Leave out --sample-rate.")
    if not rates and not is_known:
        raise OnnxportError(
            "To run recordings, onnxport needs the model's sample rate.",
            "Give the rate at which it was trained, such as --sample-rate 16000. Recordings are resampled to it.",
        )
    return min(rates, default=16000)


def _audio_input(fed: list[Input], interface: Interface, pairs: Mapping[str, str]) -> Input:
    if len(fed) != 1:
        raise _unpaired(fed, interface, pairs, for_audio=True)
    if fed[0].dtype != "float32":
        raise OnnxportError(
            f"Input {fed[0].key!r} is {fed[0].dtype}, and recordings are fed as float32.",
            f"Give sequences of its chunks as .npy samples, with --state {_AUTO}.",
        )
    return fed[0]


def _unpaired(
    fed: list[Input], interface: Interface, pairs: Mapping[str, str], *, for_audio: bool = False
) -> OnnxportError:
    """Return the error for inputs whose roles are open. Equal shapes only suggest a pair: both sides would share it."""
    if not fed:
        return OnnxportError("Every input would be state.", "Name only the state, with --state INPUT=OUTPUT.")
    outputs = [port for port in interface.outputs[1:] if port.key not in pairs.values()]
    flags = []
    for port in fed[1:]:
        alike = next((each for each in outputs if (each.shape, each.dtype) == (port.shape, port.dtype)), None)
        outputs = [each for each in outputs if each is not alike]
        if alike or not _is_one_value(port):
            flags.append(f"--state {port.key}={alike.key if alike else 'OUTPUT'}")
        elif for_audio:
            flags.append(f"--constant {port.key}=VALUE")
    flags += [f"--state {_AUTO}"] if pairs and any(flag.startswith("--state") for flag in flags) else []
    listed = "; ".join(f"{port.key} {shape_text(port.shape)}" for port in fed)
    question = "which of these inputs is the audio, and what the others are" if for_audio else "which input is state"
    return OnnxportError(
        f"The names do not say {question}: {listed}.",
        f"Pair the state, and fix any settings. By the shapes, try: {' '.join(flags) or '--state IN=OUT'}",
    )


def _is_one_value(port: Input) -> bool:
    return all(size == 1 for size in port.shape or [])


def _chunks(port: Input, rate: int, options: DenseOptions, silero_context: float | None) -> AudioChunks:
    sizes = [size for size in port.shape or [] if isinstance(size, int) and size > 1]
    is_dynamic = not all(isinstance(size, int) for size in port.shape or [])
    if len(sizes) > 1 or not (sizes or is_dynamic):
        raise OnnxportError(
            f"Input {port.key!r} is {shape_text(port.shape)}, which is no chunk of mono audio.",
            f"For a model that takes features, give sequences of them as .npy samples, with --state {_AUTO}.",
        )
    hop, context = options.chunk, options.context
    if silero_context is not None:
        hop = hop or _SILERO_HOPS[rate]
        context = int(_SILERO_HOPS[rate] * silero_context) if context is None else context
    if hop is None and sizes and context is not None and context < sizes[0]:
        hop = sizes[0] - context
    if hop is None:
        whole = (
            f"If chunks do not overlap, that is --chunk {sizes[0]}." if sizes else "Add --context if chunks overlap."
        )
        raise OnnxportError(
            f"It is unknown how many new samples input {port.key!r}, {shape_text(port.shape)}, takes in each step.",
            f"Give that number with --chunk. {whole}",
        )
    if context is None:
        context = max(sizes[0] - hop, 0) if sizes else 0
    if sizes and sizes[0] != hop + context:
        raise OnnxportError(
            f"Input {port.key!r} is {shape_text(port.shape)}, and a chunk has {hop} new samples and {context} earlier "
            f"ones, which are {hop + context}.",
            "Leave out --shape, or give the --chunk and --context that the model was trained with.",
        )
    return AudioChunks(sample_rate=rate, hop=hop, context=context)


def _step_shape(port: Input, audio: AudioChunks | None) -> list[int]:
    """Return the port's shape with each dynamic dimension at 1. For `audio`, the last of them holds the chunk."""
    shape = [size if isinstance(size, int) else 1 for size in port.shape or []]
    if audio and math.prod(shape) == 1:
        axis = max(axis for axis, size in enumerate(port.shape or []) if not isinstance(size, int))
        shape[axis] = audio.context + audio.hop
    return shape


def _try_a_step(model: Model, runner: Runner, pairs: Mapping[str, str]) -> None:
    """Run one step on zeros. Raise unless each state comes out as it goes in, and note the outputs' shapes."""
    inputs = model.interface().inputs
    feeds: Tensors = {port.key: np.zeros(_step_shape(port, None), port.dtype) for port in inputs}
    try:
        with runner.open() as run:
            outputs = run(feeds)
    except RunError as error:
        listed = ", ".join(f"{port.key} {shape_text(port.shape)}" for port in inputs)
        raise OnnxportError(
            f"The source does not run one step with {listed}. {error.message}",
            "Give the sizes that it takes with --chunk and --context, or with --shape.",
        ) from None
    for key, output in pairs.items():
        given, found = feeds[key], outputs[output]
        if (given.shape, given.dtype) != (found.shape, found.dtype):
            raise OnnxportError(
                f"Output {output!r} is {found.dtype} {shape_text(found.shape)}, so it cannot be fed back to input "
                f"{key!r}, which is {given.dtype} {shape_text(given.shape)}.",
                "Name the right pairs with --state, or fix the input with --shape. A state must not grow.",
            )
    for value in model.onnx.graph.outputs:
        value.shape = ir.Shape(outputs[str(value.name)].shape)
