"""Which family a detector belongs to, from its metadata, its graph and the values of its outputs."""

import re
from collections.abc import Mapping
from itertools import islice

from onnxport.core.errors import OnnxportError, nearest
from onnxport.core.images import as_image
from onnxport.core.interface import Input, Interface, shape_text
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.processing.decoders import DecodeStep, Size
from onnxport.tasks.classes import stated_classes
from onnxport.tasks.detection.families import ALIASES, FAMILIES, Family, Observation, are_scores
from onnxport.tasks.detection.graph import generated_picture, split_tail, tensors_for
from onnxport.tasks.graphs import picture_input

_OTHER_HEADS = {"pose": "pose", "segment": "mask", "obb": "oriented-box"}
_AS_TENSORS = "Leave out --task and --decoder to export its tensors as they are."


def find_family(name: str) -> Family:
    if (name := ALIASES.get(name, name)) not in FAMILIES:
        likely = nearest(name, FAMILIES, 1)[0]
        raise OnnxportError(
            f"There is no decoder {name!r}.", f"Did you mean {likely}? There are: {', '.join(FAMILIES)}"
        )
    return FAMILIES[name]


def looks_like_a_detector(model: Model, interface: Interface) -> bool:
    """Without running it."""
    if picture_input(interface) is None:
        return False
    if task := model.onnx.metadata_props.get("task"):
        return task == "detect"
    shapes = [port.shape or [] for port in interface.outputs]
    last = {node.op_type for node in split_tail(model.onnx.graph, [port.name for port in interface.outputs])[1]}
    if "NonMaxSuppression" in last:
        return True
    if "Concat" in last and {"Sigmoid", "Softmax"} <= last and [*map(len, shapes)] == [4]:
        return True
    is_dense = all(len(shape) == 3 for shape in shapes) and bool(last & {"Sigmoid", "Softmax"})
    return is_dense and not last & {"MatMul", "Gemm", "LSTM", "GRU"} and ("Concat" in last or len(shapes) > 3)


def usual_size(model: Model, family: Family | None) -> Size:
    sides = [int(side) for side in re.findall(r"\d{1,5}", model.onnx.metadata_props.get("imgsz", ""))]
    return (sides[0], sides[-1]) if sides and all(sides) else family.size if family else Family.size


def recognise(model: Model, port: Input, size: Size, job: Job) -> tuple[Family, DecodeStep]:
    names, metadata = [each.name for each in model.outputs], model.onnx.metadata_props
    if head := _OTHER_HEADS.get(metadata.get("task", "")):
        raise _not_plain_boxes(head)
    operators = frozenset(node.op_type for node in split_tail(model.onnx.graph, names)[1])
    plain = as_image(port, std=None if port.dtype == "uint8" else [255])
    (outputs,) = tensors_for(model, names, plain, [generated_picture(size)], job)
    seen = Observation(outputs, size, operators, metadata)
    if head := _other_head(seen):
        raise _not_plain_boxes(head)
    fitting = {name: step for name, family in FAMILIES.items() if (step := family.decoder(seen))}
    found = "; ".join(f"{name} {shape_text(output.shape)}" for name, output in islice(outputs.items(), 6))
    if job.options.decoder:
        family = find_family(job.options.decoder)
        if family.name not in fitting:
            hint = f"They fit: {', '.join(fitting)}" if fitting else _AS_TENSORS
            raise OnnxportError(
                f"--decoder {family.name} takes {family.gives}, and this model's outputs are: {found}.", hint
            )
        return family, fitting[family.name]
    likely = _likeliest(fitting, seen)
    if len(likely) == 1:
        return FAMILIES[likely[0]], fitting[likely[0]]
    if likely:
        raise OnnxportError(
            f"The outputs fit several decoders: {found}.", f"Name one with --decoder: {', '.join(likely)}"
        )
    known = "".join(f"\n    {family.name}: {family.gives}" for family in FAMILIES.values())
    raise OnnxportError(
        f"The outputs fit no --decoder: {found}.", f"Cut at tensors that fit one with --outputs. {_AS_TENSORS}{known}"
    )


def _likeliest(fitting: Mapping[str, DecodeStep], seen: Observation) -> list[str]:
    """Rows of boxes in pixels may be YOLOv5's, a decoded YOLOX's or a transposed YOLOv8's. Each has its own tail."""
    if "final" in fitting:
        return ["final"]
    stated = stated_classes(seen.metadata)
    names = [name for name, step in fitting.items() if not stated or step.classes == len(stated)] or list(fitting)
    marks = {"yolov8": "Softmax", "yolox": "Exp", "yolov5": "Pow"}
    return names if len(names) < 2 else [name for name in names if marks.get(name) in seen.operators] or names


def _other_head(seen: Observation) -> str | None:
    """Such a head has further columns beside its class scores, which must not be taken for more classes."""
    outputs = sorted(seen.outputs.values(), key=lambda output: output.ndim)
    if [output.ndim for output in outputs] == [3, 4]:
        return "mask"
    if seen.only is None or seen.only.ndim != 3:
        return None
    if {"Sin", "Cos"} <= seen.operators:
        return "oriented-box"
    output = seen.only[0]
    rows = output if seen.operators & {"NonMaxSuppression", "TopK"} or len(output) > output.shape[1] else output.T
    beyond = [column for column in range(4, rows.shape[1]) if not are_scores(rows[:, column])]
    in_pixels = [column for column in beyond if column > 5 and rows[:, column].max() > min(seen.size) / 2]
    return "pose" if are_scores(rows[:, 4:5]) and len(in_pixels) > 1 else None


def _not_plain_boxes(head: str) -> OnnxportError:
    article = "an" if head[0] == "o" else "a"
    return OnnxportError(
        f"This model has {article} {head} head, and --task detection decodes only plain boxes.", _AS_TENSORS
    )
