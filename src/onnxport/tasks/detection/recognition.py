"""Recognising a detector from its metadata, its graph and its values: its decoder, its family and its input size."""

import re
import shlex
from collections.abc import Set
from contextlib import suppress
from itertools import islice

import onnx_ir as ir

from onnxport.core.arrays import are_scores
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.graph import is_op
from onnxport.passes.observe import without_output_shapes
from onnxport.processing.decoders import Size
from onnxport.processing.heads import Yolov5Head
from onnxport.program.images import image_axes, image_layout
from onnxport.program.ports import Input, Interface, shape_text
from onnxport.tasks.detection.extras import Angle, Extras, Keypoints, MaskWeights
from onnxport.tasks.detection.families import FAMILIES, Decoder, Family, NamedDecoder
from onnxport.tasks.detection.graph import (
    SELECTING,
    Observation,
    generated_picture,
    input_size,
    plain_picture,
    split_tail,
    tensors_for,
)
from onnxport.tasks.detection.options import DetectionOptions
from onnxport.tasks.detection.table_families import table_decoders
from onnxport.tasks.detection.undecoded import ANCHORS, undecoded_forms
from onnxport.tasks.graphs import head_called, picture_input

_AS_TENSORS = "Leave out --task and --decoder to export its tensors as they are."
_MAX_NAMED = 6
_REARRANGING = {"Concat", "Constant", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Sigmoid", "Slice", "Split"}
_REARRANGING |= {"Squeeze", "Transpose", "Unsqueeze"}

_COARSEST_STRIDES = (32, 64, 128)


def likely_head(model: Model, interface: Interface) -> str | None:
    """Return Ultralytics' word for the head that the metadata or the last operators suggest. The model is not run."""
    if picture_input(interface) is None:
        return None
    if stated := model.onnx.metadata_props.get("task"):
        return stated
    shapes = [port.shape or [] for port in interface.outputs]
    last = {node.op_type for node in split_tail(model.onnx.graph, [port.name for port in interface.outputs])[1]}
    if _turns_boxes(last):
        return Angle.stated_as
    is_one_map = "Concat" in last and {"Sigmoid", "Softmax"} <= last and [*map(len, shapes)] == [4]
    is_dense = all(len(shape) == 3 for shape in shapes) and bool(last & {"Sigmoid", "Softmax"})
    is_a_table = is_dense and not last & {"MatMul", "Gemm", "LSTM", "GRU"} and ("Concat" in last or len(shapes) > 3)
    return Extras.stated_as if "NonMaxSuppression" in last or is_one_map or is_a_table else None


def recognise(
    model: Model, port: Input, size: Size, kind: type[Extras], options: DetectionOptions, job: Job
) -> Decoder:
    """Return the decoder for the model, whose input is `port` at `size`, and whose boxes have extras of this `kind`.

    Raise unless exactly one fits --decoder.
    """
    names = [each.name for each in model.outputs]
    named = NamedDecoder.parse(options.decoder)
    anchors = _parse_anchors(options.anchors)
    operators = frozenset(node.op_type for node in split_tail(model.onnx.graph, names)[1])
    (outputs,) = tensors_for(model, names, plain_picture(port), [generated_picture(size)], job)
    transposed = [name for name in names if any(is_op(n, "Transpose") for n in split_tail(model.onnx.graph, [name])[1])]
    seen = Observation(outputs, size, operators, frozenset(transposed))
    if _turns_boxes(operators) and kind is not Angle:
        raise _other_task(Angle, kind)

    def fitting(named: NamedDecoder) -> list[Decoder]:
        if kind is Extras and (forms := undecoded_forms(seen, anchors)):
            forms = [form for form in forms if not named.columns and form[0] in (named.families or FAMILIES)]
            return [Decoder(FAMILIES[name], steps) for name, steps in forms]
        return table_decoders(model, port, seen, named, kind, job)

    found = fitting(named)
    if len(found) != 1 or not found[0].is_certain:
        others = found or (fitting(NamedDecoder()) if options.decoder else [])
        if not others and kind is not Extras:
            if other := _other_head(seen, kind):
                raise _other_task(other, kind)
            if table_decoders(model, port, seen, NamedDecoder(), Extras, job):
                raise _other_task(Extras, kind)
            raise OnnxportError(
                f"The outputs do not fit --task {head_called(kind.stated_as).task}: {_outputs_text(seen)}.",
                f"It takes {kind.outputs}. Cut at such tensors with --outputs. {_AS_TENSORS}",
            )
        if not others and (maps := _readable_maps(model, port, seen, job)):
            raise OnnxportError(
                f"The outputs fit no --decoder, but the maps that they are made of do: {_outputs_text(seen)}.",
                f"End the graph at those: {shlex.join(word for name in maps for word in ('--outputs', name))}",
            )
        raise _refusal(seen, others, options, is_unfit=not found)
    if not isinstance(found[0].steps[0], Yolov5Head) and anchors:
        raise OnnxportError("--anchors is for a YOLOv5 file that ends at its maps.", "Leave it out.")
    if isinstance(found[0].steps[0], Yolov5Head) and not anchors:
        job.doubt(
            "The file ends at YOLOv5's maps and does not hold its anchors, so those of the COCO models were assumed. "
            "Training often changes them, and every box then has the wrong size. Give yours as --anchors W,H,W,H,... "
            "or confirm these with --anchors yolov5."
        )
    return found[0]


def _turns_boxes(operators: Set[str]) -> bool:
    """Whether these operators decode oriented boxes. A transformer has sines too, in its position encoding."""
    return {"Sin", "Cos"} <= operators and not operators & {"MatMul", "Gemm"}


def _readable_maps(model: Model, port: Input, seen: Observation, job: Job) -> list[str]:
    """Return the last convolutions' maps, if the tail only rearranges them and they are a known head's."""
    if not seen.operators <= _REARRANGING:
        return []
    names = [str(value.name) for value in split_tail(model.onnx.graph, [*map(str, seen.outputs)])[0]]
    (maps,) = tensors_for(model, names, plain_picture(port), [generated_picture(seen.size)], job)
    return names if undecoded_forms(Observation(maps, seen.size, frozenset()), None) else []


def _parse_anchors(text: str | None) -> list[float] | None:
    """Parse the value of --anchors into widths and heights."""
    if text is None:
        return None
    if text in ANCHORS:
        return [float(side) for side in ANCHORS[text]]
    words = re.findall(r"[^\s,;\[\]()]+", text)
    if not words or not all(re.fullmatch(r"\d+\.?\d*", word) and float(word) for word in words):
        raise OnnxportError(
            f"--anchors {text}: these are not sizes.",
            f"Give {' or '.join(ANCHORS)}, or widths and heights in pixels from the finest map on: 10,13,16,30,...",
        )
    return [float(word) for word in words]


def _outputs_text(seen: Observation) -> str:
    """List the outputs with their shapes. An NMS finds nothing in a generated picture, so a size of 0 is dynamic."""
    shown = [f"{name} {shape_text([size or 'N' for size in each.shape])}" for name, each in seen.outputs.items()]
    more = f"; and {len(shown) - _MAX_NAMED} more" if len(shown) > _MAX_NAMED else ""
    return "; ".join(shown[:_MAX_NAMED]) + more


def _refusal(seen: Observation, found: list[Decoder], options: DetectionOptions, *, is_unfit: bool) -> OnnxportError:
    """Return the error for outputs that have no single decoder.

    `found` are the decoders that fit. With `is_unfit`, they fit only without --decoder.
    """
    outputs = _outputs_text(seen)
    names = [each.family.name for each in found]
    lines = []
    for name, each in islice(zip(names, found, strict=True), _MAX_NAMED):
        if each.columns and (names.count(name) > 1 or not each.is_certain):
            lines.append(f"\n    --decoder {name}:{each.columns}")
        else:
            lines.append(f"\n    --decoder {name}  ({each.columns or each.family.gives})")
    if len(found) > _MAX_NAMED:
        lines.append(f"\n    and {len(found) - _MAX_NAMED} more orders of these columns")
    if found and is_unfit:
        return OnnxportError(
            f"--decoder {options.decoder} does not fit this model's outputs: {outputs}.",
            f"Leave it out, or name one that fits:{''.join(lines)}",
        )
    if len(found) == 1:
        return OnnxportError(
            f"The outputs fit only an unusual decoder, which the graph does not confirm: {outputs}.",
            f"If it is right, name it:{lines[0]}",
        )
    if found:
        return OnnxportError(
            f"The outputs can be read in {len(found)} ways: {outputs}.", f"Name the right one:{''.join(lines)}"
        )
    if other := _other_head(seen, Extras):
        return _other_task(other, Extras)
    known = "".join(f"\n    {family.name}: {family.gives}" for family in FAMILIES.values())
    return OnnxportError(
        f"The outputs fit no --decoder: {outputs}.",
        f"Cut at tensors that fit one with --outputs, or name a table's columns, as in --decoder "
        f"x1,y1,x2,y2,score,class. {_AS_TENSORS}{known}",
    )


def _other_head(seen: Observation, asked: type[Extras]) -> type[Extras] | None:
    """Return the kind of extras that the outputs' further tensors or columns suggest, unless that was `asked` for."""
    if sorted(output.ndim for output in seen.outputs.values()) == [3, 4] and asked is not MaskWeights:
        return MaskWeights
    if asked is Keypoints or seen.only is None or seen.only.ndim != 3:
        return None
    output = seen.only[0]
    rows = output if seen.operators & SELECTING or len(output) > output.shape[1] else output.T
    beyond = [column for column in range(4, rows.shape[1]) if not are_scores(rows[:, column])]
    in_pixels = [column for column in beyond if column > 5 and rows[:, column].max(initial=0) > min(seen.size) / 2]
    return Keypoints if are_scores(rows[:, 4:5]) and len(in_pixels) > 1 else None


def _other_task(found: type[Extras], asked: type[Extras]) -> OnnxportError:
    own = head_called(found.stated_as)
    return OnnxportError(
        f"--task {head_called(asked.stated_as).task} does not fit: this model has {own.head} head.",
        f"Give --task {own.task}.",
    )


def settle_size(model: Model, options: DetectionOptions, job: Job) -> None:
    """Fix a dynamic size at the metadata's or the family's, and refuse a --shape at which the model does not run."""
    port = model.interface().inputs[0]
    if (size := input_size(port)) is None:
        size = _usual_size(model, options)
        height, width = size
        job.warn(
            f"The file's input size is dynamic, so it was fixed at {height}x{width} (height x width). See --shape."
        )
        job.record("shape", fix_shapes(model, {port.name: list(size)}, job) or "")
    elif options.shape and not _runs_at(model, size, job) and (fitting := _nearest_sizes(model, size, job)):
        raise OnnxportError(
            "This detector does not run at {}x{}: its maps of different strides do not fit together.".format(*size),
            f"The nearest sizes that fit are {' and '.join(f'--shape {h}x{w}' for h, w in fitting)}",
        )


def _usual_size(model: Model, options: DetectionOptions) -> Size:
    """Return the size in the metadata, or else that of the family that --decoder names, or else the default."""
    sides = [int(side) for side in re.findall(r"\d{1,5}", model.onnx.metadata_props.get("imgsz", ""))]
    if sides and all(sides):
        return sides[0], sides[-1]
    named = NamedDecoder.parse(options.decoder).families
    return FAMILIES[named[0]].size if named else Family.size


def _nearest_sizes(model: Model, size: Size, job: Job) -> list[Size]:
    """Return the sizes next to `size`, in multiples of a usual stride, at which the model runs."""
    for stride in _COARSEST_STRIDES:
        below = max(size[0] // stride, 1) * stride, max(size[1] // stride, 1) * stride
        above = -(-size[0] // stride) * stride, -(-size[1] // stride) * stride
        if fitting := [each for each in dict.fromkeys((below, above)) if _runs_at(model, each, job)]:
            return fitting
    return []


def _runs_at(model: Model, size: Size, job: Job) -> bool:
    copy = Model.of(without_output_shapes(model.onnx))
    for node in copy.onnx.graph:
        for value in node.outputs:
            value.shape = None
    port = model.interface().inputs[0]
    shape = list(port.shape or [])
    height, width, _ = image_axes(image_layout(port))
    shape[height], shape[width] = size
    copy.onnx.graph.inputs[0].shape = ir.Shape(shape)
    picture = plain_picture(port.model_copy(update={"shape": shape}))
    with suppress(OnnxportError):
        return bool(tensors_for(copy, [each.name for each in copy.outputs], picture, [generated_picture(size)], job))
    return False
