"""From the readings of a table that the evidence allows to the families that they belong to."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from onnxport.core.job import Job
from onnxport.core.model import Model
from onnxport.labels.classes import stated_classes
from onnxport.processing.decoders import Size
from onnxport.program.ports import Input
from onnxport.tasks.detection.evidence import TableEvidence, prefer
from onnxport.tasks.detection.extras import Angle, Extras
from onnxport.tasks.detection.families import FAMILIES, Decoder, NamedDecoder
from onnxport.tasks.detection.graph import SELECTING, Observation, Tail, open_tail, plain_picture, simplified
from onnxport.tasks.detection.tables import Layout, Reading, layouts


def table_decoders(
    model: Model, port: Input, seen: Observation, named: NamedDecoder, kind: type[Extras], job: Job
) -> list[Decoder]:
    """Return the decoders for the first table among the outputs that can be read. Further outputs are ignored.

    The table must end in extras of this `kind`.
    """
    simple = simplified(model, job)
    for layout in sorted(layouts(seen.outputs), key=lambda each: (-len(each.names), each.width)):
        with open_tail(model, simple, layout.names, plain_picture(port), seen.size, job) as tail:
            choices = list(kind.choices(layout.width, seen))
            if found := _readable(layout, tail, choices, named, model.onnx.metadata_props):
                return [each for evidence, possible in found for each in _decoders(evidence, possible, named, model)]
    return []


def _readable(
    layout: Layout, tail: Tail, choices: Sequence[Extras], named: NamedDecoder, metadata: Mapping[str, str]
) -> list[tuple[TableEvidence, list[Reading]]]:
    """Return the evidence and the possible readings for each of the `choices` that the table may end in.

    A known head settles the choice. Otherwise the values must fit, and then the metadata may choose.
    """
    rows = layout.table(tail.tensors)
    channels = {tail.tensors[name].shape[1] for level in tail.levels for name in level}
    found = []
    for extras in choices:
        fits = extras.fit(rows, tail.operators)
        if fits or extras.count in channels:
            evidence = TableEvidence(replace(layout, extras=extras), tail)
            possible = evidence.possible(is_named=bool(named.families or named.columns))
            if possible and (fits or evidence.head):
                found.append((evidence, possible))
    found = [each for each in found if each[0].head] or found
    return [each for each in found if each[0].layout.extras.are_as_stated(metadata)] or found


def _decoders(evidence: TableEvidence, possible: list[Reading], named: NamedDecoder, model: Model) -> Iterator[Decoder]:
    """Yield a decoder for each of the `possible` readings that the metadata and --decoder leave, and its family."""
    metadata = model.onnx.metadata_props
    tail = evidence.tail
    extras = evidence.layout.extras
    is_tensorflow = any(name.startswith("detection_boxes") for name in evidence.layout.names)
    is_tensorflow |= model.onnx.producer_name == "tf2onnx" and not extras.are_as_stated(metadata)
    if named.columns:
        left = [each for each in possible if each.column_names() == named.columns]
    else:
        stated = prefer(possible, lambda each: _is_as_stated(each, metadata, tail.size))
        left = evidence.likeliest(stated, y_first=is_tensorflow and not evidence.shows_the_axes)
    if named.families and not named.columns:
        left = _of_the_families(left, named.families, evidence, metadata)
        left = prefer(left, lambda each: each.is_in_the_usual_order and each.form != "top-left")
        if "final" in named.families:
            left = prefer(left, lambda each: each.form == "corners")
    left = evidence.distinct(_by_objectness(left, evidence, metadata))

    for reading in left:
        families = _families(reading, evidence, metadata)
        if named.families:
            families = [name for name in named.families if name in families][:1] or [named.families[0]]
        else:
            families = _likeliest_families(families, reading, evidence)
        is_named = bool(named.columns or (named.families and reading.is_in_the_usual_order))
        # Values do not show which way an angle turns.
        is_shown = evidence.is_certain(reading) and (evidence.head is not None or not isinstance(extras, Angle))
        for name in families:
            yield Decoder(
                FAMILIES[name],
                [reading.step(tail.size)],
                reading.column_names(),
                is_filtered=reading.columns.label is not None and bool(tail.operators & SELECTING),
                knows_its_family=bool(named.families) or _shows_its_family(reading, evidence, metadata),
                is_certain=is_named or is_shown or _is_as_stated(reading, metadata, tail.size),
                extras=extras,
            )


def _of_the_families(
    left: list[Reading], families: Sequence[str], evidence: TableEvidence, metadata: Mapping[str, str]
) -> list[Reading]:
    """Return the readings of the first of `families` that has any.

    Otherwise return those that show no family: such a table can be from any, and takes that family's preprocessing.
    """
    for family in families:
        if own := [each for each in left if family in _families(each, evidence, metadata)]:
            return own
    return [each for each in left if not _shows_its_family(each, evidence, metadata)]


def _shows_its_family(reading: Reading, evidence: TableEvidence, metadata: Mapping[str, str]) -> bool:
    """Whether the reading tells the model's family. Any detector can be given a tail that ends in corners."""
    is_common_to_all = _families(reading, evidence, metadata)[0] in ("final", "yolo-nas")
    return not is_common_to_all or evidence.head is not None or "names" in metadata


def _is_rtdetr(metadata: Mapping[str, str]) -> bool:
    if "head" in metadata:
        return metadata["head"].startswith("RTDETR")
    return bool(re.match(r"Ultralytics rt-?detr", metadata.get("description", ""), re.IGNORECASE))


def _is_as_stated(reading: Reading, metadata: Mapping[str, str], size: Size) -> bool:
    """Whether the reading is what Ultralytics writes for the head that the metadata names."""
    if not reading.is_in_the_usual_order:
        return False
    if _is_rtdetr(metadata):
        return reading.form == "center" and reading.is_normalized(size) and reading.columns.objectness is None
    extras = reading.layout.extras
    has_corners = reading.columns.label is not None and extras.go_with("corners")
    return extras.are_as_stated(metadata) and reading.form == ("corners" if has_corners else "center")


def _by_objectness(left: list[Reading], evidence: TableEvidence, metadata: Mapping[str, str]) -> list[Reading]:
    """Choose between readings with and without an objectness, which the values cannot tell from one more class."""
    if len({each.columns.objectness is None for each in left}) < 2:
        return left
    operators = evidence.tail.operators
    layout = evidence.layout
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
    """Return the families whose outputs can be read in this way, with the usual one first."""
    columns = reading.columns
    is_centred = reading.form == "center"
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
    extras = reading.layout.extras
    if is_centred and reading.is_normalized(evidence.tail.size) and columns.objectness is None and not extras.count:
        has_queries = evidence.anchors(reading) is None and not (extras.are_as_stated(metadata) and evidence.head)
        return ["rtdetr", *families] if has_queries else [*families, "rtdetr"]
    return families


def _likeliest_families(families: list[str], reading: Reading, evidence: TableEvidence) -> list[str]:
    """Narrow the families down. YOLOv5 and YOLOX give the same table, and only the tail tells them apart."""
    operators = evidence.tail.operators
    if families != ["yolov5", "yolox"] or evidence.head or "Pow" in operators or (evidence.anchors(reading) or 1) > 1:
        return families[:1]
    return ["yolox"] if "Exp" in operators else families
