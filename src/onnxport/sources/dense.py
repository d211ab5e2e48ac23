"""What every source of an ordinary dense network shares: its options, inputs, samples and passes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxport.core.errors import OnnxportError
from onnxport.core.images import as_image, channel_count, image_layout
from onnxport.core.interface import Input, Task, shape_text
from onnxport.core.model import Model
from onnxport.core.route import Job, Pass
from onnxport.core.running import Probe, Runner, Sample, tasks_of
from onnxport.formats.samples.dense import read_samples
from onnxport.formats.samples.generated import generate_samples, with_variations
from onnxport.passes.graph import is_op, varying_values
from onnxport.passes.l2_norm import CUT_L2_NORM

DENSE_TARGETS = ("onnx", "rknn", "kneron")
DENSE_OPTIONS = frozenset({"shape", "mean", "std", "channel_order", "cut_l2_norm"})
_KEEPS_MEANING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def dense_passes(job: Job) -> list[Pass]:
    return [CUT_L2_NORM] if job.options.cut_l2_norm else []


def apply_image_options(model: Model, job: Job) -> None:
    """Turn --mean, --std and --channel-order into the host steps of every image input."""
    mean, std, order = job.options.mean, job.options.std, job.options.channel_order
    if mean is None and std is None and order is None:
        return
    ports = model.interface().inputs
    if not any(map(image_layout, ports)):
        found = "; ".join(f"{port.name} is {port.dtype} {shape_text(port.shape)}" for port in ports)
        raise OnnxportError(
            f"--mean, --std and --channel-order describe an image input, and this model has none: {found}.",
            "An image input has four axes, with 1 or 3 channels first or last. If they are open, give --shape.",
        )
    for index, port in enumerate(ports):
        if image_layout(port):
            check_image_options(port, job)
            model.inputs[index] = as_image(port, mean, std, order or "rgb")
    if mean is None and std is None:
        job.warn("Without --mean and --std, the model is taken to expect pixels from 0 to 255.")
    elif order is None and any(image_layout(port) and channel_count(port) == 3 for port in ports):
        job.warn("The channel order is assumed to be RGB. If the model expects BGR, give --channel-order bgr.")


def check_image_options(port: Input, job: Job) -> None:
    channels = channel_count(port)
    for flag, values in (("--mean", job.options.mean), ("--std", job.options.std)):
        if values is not None and len(values) not in (1, channels):
            raise OnnxportError(
                f"{flag} has {len(values)} values, and input {port.name!r} has {channels} channel(s).",
                "Give one value, or one per channel with commas between.",
            )
        if values is not None and port.dtype == "uint8":
            raise OnnxportError(f"Input {port.name!r} takes uint8 pixels as they are.", f"Leave out {flag}.")
    if channels == 1 and job.options.channel_order == "bgr":
        raise OnnxportError(f"Input {port.name!r} is grey.", "Leave out --channel-order.")
    if max(job.options.std or [2]) < 1 and max(job.options.mean or [0]) < 1:
        job.warn("--mean and --std are on the 0-255 scale, and these look like 0-1 values: multiply them by 255.")


def dense_probe(model: Model, reference: Runner, job: Job, traced: Mapping[str, Sequence[int]] | None = None) -> Probe:
    """`reference` takes and gives the tensors of `model` as it is now, before any pass.

    `traced` holds the input shapes at which a framework recorded the graph.
    """
    graph = model.onnx.graph
    for port, value in zip(model.outputs, graph.outputs, strict=True):
        port.task = port.task or _task(value)
    interface, varying = model.interface(), varying_values(graph)
    index_limits = {str(value.name): limit for value in graph.inputs if (limit := _index_limit(value))}
    branches = any(is_op(node, "If") for node in graph)

    def samples() -> list[Sample]:
        if branches and not job.options.samples:
            job.warn("The model has branches, and generated inputs may not take all of them. Give --samples.")
        if not traced:
            return dense_samples(interface.inputs, job, index_limits)
        ports = interface.inputs if job.options.samples else _sized(interface.inputs, traced, 0)
        return dense_samples(ports, job, index_limits) + _at_other_sizes(interface.inputs, traced, index_limits)

    # The scores show whether the output follows the input, so their labels may well be all background.
    fixed = [port.labels_key for port in interface.outputs if port.label_steps]
    return Probe(
        samples=samples,
        reference=reference.through(interface),
        tasks=tasks_of(interface),
        fixed_outputs=frozenset(str(value.name) for value in graph.outputs if value not in varying).union(fixed),
    )


def dense_samples(ports: Sequence[Input], job: Job, index_limits: dict[str, int]) -> list[Sample]:
    if job.options.samples:
        return with_variations(read_samples(ports, job), ports)
    return generate_samples(ports, index_limits)


def _sized(ports: Sequence[Input], traced: Mapping[str, Sequence[int]], growth: int) -> list[Input]:
    """The ports with each open size at what was traced, plus `growth`. A batch grows by one at most."""
    sized = []
    for port in ports:
        shape = [
            size if isinstance(size, int) else traced[port.name][axis] + (growth if axis else min(growth, 1))
            for axis, size in enumerate(port.shape or [])
        ]
        sized.append(port.model_copy(update={"shape": shape}))
    return sized


def _at_other_sizes(
    ports: Sequence[Input], traced: Mapping[str, Sequence[int]], index_limits: dict[str, int]
) -> list[Sample]:
    """A trace can freeze a size or a branch on one, which only shows at another size, and often only an odd one."""
    samples: dict[str, Sample] = {}
    for growth in (32, 7):
        grown = _sized(ports, traced, growth)
        name = "generated: at " + ", ".join(shape_text(port.shape) for port in grown)
        if name not in samples and any(old.shape != new.shape for old, new in zip(ports, grown, strict=True)):
            usual = next(sample for sample in generate_samples(grown, index_limits) if not sample.extreme)
            samples[name] = replace(usual, name=name)
    return list(samples.values())


def _task(output: ir.Value) -> Task | None:
    node = output.producer()
    while node and is_op(node, *_KEEPS_MEANING) and node.inputs[0]:
        node = node.inputs[0].producer()
    if is_op(node, "ArgMax", "ArgMin"):
        return "labels"
    one_row_each = output.shape is not None and len(output.shape) == 2
    return "classes" if one_row_each and is_op(node, "Softmax", "LogSoftmax") else None


def _index_limit(value: ir.Value) -> int | None:
    """The size of the smallest table in which an integer input looks something up."""
    limits = []
    for node, position in value.uses():
        table = node.inputs[0]
        if is_op(node, "Gather") and position == 1 and table is not None and table.shape:
            limits.append(table.shape[node.attributes.get_int("axis", 0)])
        elif is_op(node, *_KEEPS_MEANING) and position == 0:
            limits.append(_index_limit(node.outputs[0]) or 0)
    return min((limit for limit in limits if isinstance(limit, int) and limit > 0), default=None)
