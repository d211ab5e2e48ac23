"""How a detector's outputs are to be read, and its family: from its metadata, its graph and its values."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from onnxport.core.errors import OnnxportError, did_you_mean
from onnxport.core.images import as_image
from onnxport.core.interface import Input, Interface, shape_text
from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.processing import HostAnswerStep
from onnxport.processing.decoders import Size
from onnxport.processing.heads import Yolov5Head
from onnxport.tasks.classes import stated_classes
from onnxport.tasks.detection.evidence import TableEvidence, prefer
from onnxport.tasks.detection.families import ALIASES, FAMILIES, Family
from onnxport.tasks.detection.graph import generated_picture, split_tail, tensors_for
from onnxport.tasks.detection.tables import BOX_NAMES, Reading, layouts
from onnxport.tasks.detection.tail import SELECTING, open_tail, simplified
from onnxport.tasks.detection.undecoded import ANCHORS, Observation, are_scores, undecoded_forms
from onnxport.tasks.graphs import picture_input

_AS_TENSORS = "Leave out --task and --decoder to export its tensors as they are."
_COLUMNS = (*dict.fromkeys(name for names in BOX_NAMES.values() for name in names), "score", "class", "scores")
_ALL_COLUMNS = (*_COLUMNS, "objectness", "skip")
_MOST_NAMED = 6
_REARRANGING = {"Concat", "Constant", "Flatten", "Gather", "Identity", "Reshape", "Shape", "Sigmoid", "Slice", "Split"}
_REARRANGING |= {"Squeeze", "Transpose", "Unsqueeze"}


@dataclass(frozen=True)
class Detector:
    """One way to take a model's outputs."""

    family: Family
    steps: list[HostAnswerStep]
    """From the outputs to candidates."""
    columns: str = ""
    """For a table: the names of its columns, as --decoder takes them."""
    is_filtered: bool = False
    """Whether the graph has chosen its boxes, so that they need no NMS."""
    knows_its_family: bool = True
    is_certain: bool = True
    """False where the user must confirm it, even if nothing else fits."""


@dataclass(frozen=True)
class Wish:
    """What --decoder asks for."""

    families: Sequence[str] = ()
    columns: str = ""

    @classmethod
    def parse(cls, text: str | None) -> "Wish":
        words = re.findall(r"[^\s,;:]+", text or "")
        families = ALIASES.get(words[0], [words[0]]) if words and words[0] not in _ALL_COLUMNS else []
        columns = words[1:] if families else words
        if families and families[0] not in FAMILIES:
            hint = did_you_mean(words[0], FAMILIES, f"There are: {', '.join(FAMILIES)}")
            raise OnnxportError(f"There is no decoder {words[0]!r}.", hint)
        if unknown := [word for word in columns if word not in _ALL_COLUMNS]:
            raise OnnxportError(
                f"--decoder {text}: there is no column called {unknown[0]!r}.", f"There are: {', '.join(_ALL_COLUMNS)}"
            )
        return cls(families, ",".join(columns))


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


def plain_picture(port: Input) -> Input:
    """The port with a preparation that will do until the family is known."""
    return as_image(port, std=None if port.dtype == "uint8" else [255])


def recognise(model: Model, port: Input, size: Size, job: Job) -> Detector:
    """Raises unless just one way fits both the model and --decoder."""
    names = [each.name for each in model.outputs]
    wish, anchors = Wish.parse(job.options.decoder), _anchors(job.options.anchors)
    operators = frozenset(node.op_type for node in split_tail(model.onnx.graph, names)[1])
    (outputs,) = tensors_for(model, names, plain_picture(port), [generated_picture(size)], job)
    seen = Observation(outputs, size, operators)
    if {"Sin", "Cos"} <= operators and not operators & {"MatMul", "Gemm"}:
        raise _not_plain_boxes("oriented-box")

    def fitting(wish: Wish) -> list[Detector]:
        if forms := undecoded_forms(seen, anchors):
            forms = [form for form in forms if not wish.columns and form[0] in (wish.families or FAMILIES)]
            return [Detector(FAMILIES[name], steps) for name, steps in forms]
        return _as_a_table(model, port, seen, wish, job)

    found = fitting(wish)
    if len(found) != 1 or not found[0].is_certain:
        others = found or (fitting(Wish()) if job.options.decoder else [])
        if not others and (maps := _readable_maps(model, port, seen, job)):
            raise OnnxportError(
                f"The outputs fit no --decoder, but the maps that they are made of do: {_outputs_text(seen)}.",
                f"End the graph at those: {shlex.join(word for name in maps for word in ('--outputs', name))}",
            )
        raise _refusal(seen, others, job, is_unfit=not found)
    if not isinstance(found[0].steps[0], Yolov5Head) and anchors:
        raise OnnxportError("--anchors is for a YOLOv5 file that ends at its maps.", "Leave it out.")
    if isinstance(found[0].steps[0], Yolov5Head) and not anchors:
        job.doubt(
            "The file ends at YOLOv5's maps and does not hold its anchors, so those of the COCO models were assumed. "
            "Training often changes them, and every box then has the wrong size. Give yours as --anchors W,H,W,H,... "
            "or confirm these with --anchors yolov5."
        )
    return found[0]


def _readable_maps(model: Model, port: Input, seen: Observation, job: Job) -> list[str]:
    """The last convolutions' maps, if the tail only rearranges them and they are a known head's."""
    if not seen.operators <= _REARRANGING:
        return []
    names = [str(value.name) for value in split_tail(model.onnx.graph, [*seen.outputs])[0]]
    (maps,) = tensors_for(model, names, plain_picture(port), [generated_picture(seen.size)], job)
    return names if undecoded_forms(Observation(maps, seen.size, frozenset()), None) else []


def _anchors(text: str | None) -> list[float] | None:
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


def _as_a_table(model: Model, port: Input, seen: Observation, wish: Wish, job: Job) -> list[Detector]:
    """The first table that can be read decides. Any further outputs are beside it."""
    simple = simplified(model, job)
    for layout in sorted(layouts(seen.outputs), key=lambda each: (-len(each.names), each.width)):
        with open_tail(model, simple, layout.names, plain_picture(port), seen.size, job) as tail:
            evidence = TableEvidence(layout, tail)
            if possible := evidence.possible(is_named=bool(wish.families or wish.columns)):
                return list(_detectors(evidence, possible, wish, model))
    return []


def _detectors(evidence: TableEvidence, possible: list[Reading], wish: Wish, model: Model) -> Iterator[Detector]:
    metadata, tail = model.onnx.metadata_props, evidence.tail
    is_tensorflow = any(name.startswith("detection_boxes") for name in evidence.layout.names)
    is_tensorflow |= model.onnx.producer_name == "tf2onnx" and not _is_ultralytics(metadata)
    if wish.columns:
        left = [each for each in possible if each.column_names() == wish.columns]
    else:
        stated = prefer(possible, lambda each: _is_as_stated(each, metadata, tail.size))
        left = evidence.likeliest(stated, y_first=is_tensorflow and not evidence.shows_the_axes)
    if wish.families and not wish.columns:
        left = _of_the_families(left, wish.families, evidence, metadata)
        left = prefer(left, lambda each: each.is_in_the_usual_order and each.form != "top-left")
        left = prefer(left, lambda each: each.form == "corners") if "final" in wish.families else left
    left = evidence.distinct(_by_objectness(left, evidence, metadata))

    for reading in left:
        families = _families(reading, evidence, metadata)
        if wish.families:
            families = [name for name in wish.families if name in families][:1] or [wish.families[0]]
        else:
            families = _likeliest_families(families, reading, evidence)
        is_named = bool(wish.columns or (wish.families and reading.is_in_the_usual_order))
        for name in families:
            yield Detector(
                FAMILIES[name],
                [reading.step(tail.size)],
                reading.column_names(),
                is_filtered=reading.columns.label is not None and bool(tail.operators & SELECTING),
                knows_its_family=bool(wish.families) or _shows_its_family(reading, evidence, metadata),
                is_certain=is_named or evidence.is_certain(reading) or _is_as_stated(reading, metadata, tail.size),
            )


def _of_the_families(
    left: list[Reading], families: Sequence[str], evidence: TableEvidence, metadata: Mapping[str, str]
) -> list[Reading]:
    """Those of the first family that has any. A table that shows no family can be from any, and takes its pictures."""
    for family in families:
        if own := [each for each in left if family in _families(each, evidence, metadata)]:
            return own
    return [each for each in left if not _shows_its_family(each, evidence, metadata)]


def _shows_its_family(reading: Reading, evidence: TableEvidence, metadata: Mapping[str, str]) -> bool:
    """Any detector can be given a tail that ends in corners."""
    is_common_to_all = _families(reading, evidence, metadata)[0] in ("final", "yolo-nas")
    return not is_common_to_all or evidence.head is not None or "names" in metadata


def _is_ultralytics(metadata: Mapping[str, str]) -> bool:
    return metadata.get("task") == "detect" and "names" in metadata


def _is_rtdetr(metadata: Mapping[str, str]) -> bool:
    if "head" in metadata:
        return metadata["head"].startswith("RTDETR")
    return bool(re.match(r"Ultralytics rt-?detr", metadata.get("description", ""), re.IGNORECASE))


def _is_as_stated(reading: Reading, metadata: Mapping[str, str], size: Size) -> bool:
    """Whether it is what Ultralytics writes for the head that the metadata names."""
    if not reading.is_in_the_usual_order:
        return False
    if _is_rtdetr(metadata):
        return reading.form == "center" and reading.is_normalized(size) and reading.columns.objectness is None
    return _is_ultralytics(metadata) and reading.form == ("center" if reading.columns.label is None else "corners")


def _by_objectness(left: list[Reading], evidence: TableEvidence, metadata: Mapping[str, str]) -> list[Reading]:
    """The values cannot tell an objectness from one more class."""
    if len({each.columns.objectness is None for each in left}) < 2:
        return left
    operators, layout = evidence.tail.operators, evidence.layout
    if (names := stated_classes(metadata)) and any(each.classes == len(names) for each in left):
        return [each for each in left if each.classes == len(names)]
    if len(layout.names) > 1:
        has_objectness = 1 in layout.widths
    elif (anchors := evidence.anchors(left[0])) and (anchors > 1 or operators & {"Exp", "Pow"}):
        has_objectness = True
    elif layout.transposed or "Softmax" in operators or (not anchors and left[0].is_normalized(evidence.tail.size)):
        has_objectness = False
    else:
        return left
    return [each for each in left if (each.columns.objectness is not None) == has_objectness]


def _families(reading: Reading, evidence: TableEvidence, metadata: Mapping[str, str]) -> list[str]:
    """Those whose outputs can be read in this way. The first is the usual one."""
    columns, is_centred = reading.columns, reading.form == "center"
    if reading.has_background:
        families = ["ssd"]
    elif columns.label is not None:
        families = ["final"]
    elif columns.objectness is None:
        families = ["yolov8"] if is_centred else ["yolo-nas", "yolov8"]
    elif (evidence.rows[:, columns.objectness] == 1).all():
        families = ["yolov6", "yolov5"]
    else:
        families = ["yolov5", "yolox"]
    if _is_rtdetr(metadata):
        return ["rtdetr", *families]
    if evidence.head == "yolox":
        return ["yolox", *families]
    if is_centred and reading.is_normalized(evidence.tail.size) and columns.objectness is None:
        has_queries = evidence.anchors(reading) is None and not (_is_ultralytics(metadata) and evidence.head)
        return ["rtdetr", *families] if has_queries else [*families, "rtdetr"]
    return families


def _likeliest_families(families: list[str], reading: Reading, evidence: TableEvidence) -> list[str]:
    """YOLOv5 and YOLOX give the same table for different pictures, and only the tail tells them apart."""
    operators = evidence.tail.operators
    if families != ["yolov5", "yolox"] or evidence.head or "Pow" in operators or (evidence.anchors(reading) or 1) > 1:
        return families[:1]
    return ["yolox"] if "Exp" in operators else families


def _outputs_text(seen: Observation) -> str:
    """An NMS finds nothing in a generated picture, so a size of 0 is an open one."""
    shown = [f"{name} {shape_text([size or 'N' for size in each.shape])}" for name, each in seen.outputs.items()]
    more = f"; and {len(shown) - _MOST_NAMED} more" if len(shown) > _MOST_NAMED else ""
    return "; ".join(shown[:_MOST_NAMED]) + more


def _refusal(seen: Observation, found: list[Detector], job: Job, *, is_unfit: bool) -> OnnxportError:
    """`found` is what fits. With `is_unfit`, that is without --decoder."""
    outputs = _outputs_text(seen)
    names, lines = [each.family.name for each in found], []
    for name, each in islice(zip(names, found, strict=True), _MOST_NAMED):
        if each.columns and (names.count(name) > 1 or not each.is_certain):
            lines.append(f"\n    --decoder {name}:{each.columns}")
        else:
            lines.append(f"\n    --decoder {name}  ({each.columns or each.family.gives})")
    if len(found) > _MOST_NAMED:
        lines.append(f"\n    and {len(found) - _MOST_NAMED} more orders of these columns")
    if found and is_unfit:
        return OnnxportError(
            f"--decoder {job.options.decoder} does not fit this model's outputs: {outputs}.",
            f"Leave it out, or name one that fits:{''.join(lines)}",
        )
    if len(found) == 1:
        return OnnxportError(
            f"The outputs fit only an unusual reading, which the graph does not confirm: {outputs}.",
            f"If it is right, name it:{lines[0]}",
        )
    if found:
        return OnnxportError(
            f"The outputs can be read in {len(found)} ways: {outputs}.", f"Name the right one:{''.join(lines)}"
        )
    if head := _other_head(seen):
        return _not_plain_boxes(head)
    known = "".join(f"\n    {family.name}: {family.gives}" for family in FAMILIES.values())
    return OnnxportError(
        f"The outputs fit no --decoder: {outputs}.",
        f"Cut at tensors that fit one with --outputs, or name a table's columns, as in --decoder "
        f"x1,y1,x2,y2,score,class. {_AS_TENSORS}{known}",
    )


def _other_head(seen: Observation) -> str | None:
    """Such a head has further columns beside its class scores."""
    if sorted(output.ndim for output in seen.outputs.values()) == [3, 4]:
        return "mask"
    if seen.only is None or seen.only.ndim != 3:
        return None
    output = seen.only[0]
    rows = output if seen.operators & SELECTING or len(output) > output.shape[1] else output.T
    beyond = [column for column in range(4, rows.shape[1]) if not are_scores(rows[:, column])]
    in_pixels = [column for column in beyond if column > 5 and rows[:, column].max(initial=0) > min(seen.size) / 2]
    return "pose" if are_scores(rows[:, 4:5]) and len(in_pixels) > 1 else None


def _not_plain_boxes(head: str) -> OnnxportError:
    article = "an" if head[0] == "o" else "a"
    return OnnxportError(
        f"This model has {article} {head} head, and --task detection decodes only plain boxes.", _AS_TENSORS
    )
