"""What tasks ask of a graph and its metadata to tell whether it is theirs."""

from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from onnxport.core.model import Model, ModelKind
from onnxport.errors import OnnxportError
from onnxport.options.dense import DenseOptions
from onnxport.passes.graph import is_op
from onnxport.processing import Cast, Reshape
from onnxport.processing.tensor import Greater, IndexOfMax, Interpolate, Transpose
from onnxport.program.images import before_steps, image_layout
from onnxport.program.ports import Dimension, Input, Interface, Output, Port
from onnxport.tasks import FALLBACK

KEEPS_MEANING = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


def last_operation(model: Model, port: Output) -> ir.Node | None:
    """Return the node that computes the output, before any that only change its shape or type."""
    node = next(value for value in model.onnx.graph.outputs if value.name == port.name).producer()
    while node and is_op(node, *KEEPS_MEANING) and node.inputs[0]:
        node = node.inputs[0].producer()
    return node


def outputs_of(model: Model) -> Iterator[tuple[Output, Output]]:
    """Pair each of the model's own output ports with a copy that has its shape and type."""
    return zip(model.outputs, model.interface().outputs, strict=True)


def picture_input(interface: Interface) -> Input | None:
    """Return the model's only input, if that takes a picture."""
    ports = [before_steps(port) for port in interface.inputs]
    return ports[0] if len(ports) == 1 and image_layout(ports[0]) else None


def after_steps(port: Output) -> Output:
    """Return the port with the shape and type of the source's output, which postprocessing makes of the file's."""
    shape = port.shape
    dtype = port.dtype
    for step in port.score_steps:
        match step:
            case Cast():
                dtype = step.dtype
            case Greater():
                dtype = "bool"
            case Reshape():
                shape = [None if size < 0 else size for size in step.shape]
            case Transpose() if shape:
                shape = [shape[axis] for axis in step.axes]
            case Interpolate() if shape:
                shape = [*shape[:2], step.height, step.width]
            case IndexOfMax() if shape:
                kept = [1] if step.keepdims else []
                shape = [*shape[: step.axis], *kept, *shape[step.axis + 1 :]]
                dtype = "int64"
    return port.model_copy(update={"shape": shape, "dtype": dtype}) if port.score_steps else port


def is_float(port: Port) -> bool:
    return "float" in (port.dtype or "")


def row_length(port: Output) -> Dimension:
    """Return C for an output of one row for each input, as [N, C] or [N, C, 1, 1], and otherwise 0."""
    shape = port.shape
    if not shape or any(size != 1 for size in shape[2:]):
        return 0
    return shape[1] if len(shape) > 1 else shape[0]


def has_a_row_each(port: Output, interface: Interface) -> bool:
    """Whether the output has a row for each input, as opposed to one for each box or each frame."""
    rows = port.shape[0] if port.shape and len(port.shape) > 1 else 1
    batches = [each.shape[0] for each in interface.inputs if each.shape]
    is_dynamic = not isinstance(rows, int) and not all(isinstance(batch, int) for batch in batches)
    return rows == 1 or rows in batches or is_dynamic


@dataclass(frozen=True)
class StatedHead:
    """The head that a file's metadata states, as Ultralytics writes it. The file is never read for another task."""

    word: str
    """The value of `task` in the metadata."""
    head: str
    purpose: str
    task: str | None = None
    """The task that reads this head. None where onnxport has none."""
    is_enough: bool = False
    """Whether an export adopts the task, with its processing steps, although no option names it."""

    def allows(self, task: str, options: DenseOptions) -> bool:
        """Whether the model may have this task. Any network gives an embedding once --outputs has cut its head off."""
        return task in (self.task, FALLBACK) or (task == "embedding" and bool(options.outputs))

    def refusal(self, flag: str, *, can_stay: bool = False) -> OnnxportError:
        """Return the error for the option `flag`, which asks for another task. One that `can_stay` fits both."""
        if self.task is None:
            step = f"That is not supported yet. Leave out {flag} to export the outputs as plain tensors."
        elif can_stay:
            step = f"Add --task {self.task}."
        else:
            step = f"Replace {flag} with --task {self.task}."
        return OnnxportError(
            f"{flag} does not fit: this model has {self.head} head, for {self.purpose} "
            f"(its metadata says task={self.word}).",
            f"{step} If the metadata is wrong, remove it with: onnxport meta FILE --unset task",
        )


_HEADS = (
    StatedHead("classify", "a class", "classification", "classification"),
    StatedHead("detect", "a box", "detection", "detection"),
    StatedHead("semantic", "a label-map", "semantic segmentation", "segmentation"),
    StatedHead("segment", "a mask", "instance segmentation", "instance-segmentation", is_enough=True),
    StatedHead("pose", "a pose", "pose estimation", "pose", is_enough=True),
    StatedHead("obb", "an oriented-box", "oriented detection", "oriented-detection", is_enough=True),
    StatedHead("depth", "a depth", "depth estimation"),
)


def head_called(word: str) -> StatedHead:
    """Return the head for which Ultralytics' metadata has this word."""
    return next(head for head in _HEADS if head.word == word)


def stated_head(model: Model) -> StatedHead | None:
    """Return the head that the model's metadata states, if any."""
    if model.kind != ModelKind.DENSE:
        return None
    word = model.onnx.metadata_props.get("task", "").strip().lower()
    return next((head for head in _HEADS if head.word == word), None)
