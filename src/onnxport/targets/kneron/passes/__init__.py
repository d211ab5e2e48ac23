"""Exact rewrites into the forms that Kneron's compiler prefers, and that the chosen chip takes."""

from collections.abc import Iterator
from dataclasses import replace

from onnxport.core.job import Job, Pass
from onnxport.core.messages import some_of
from onnxport.core.model import Model
from onnxport.core.names import source_names
from onnxport.passes.constants import static_shape
from onnxport.passes.editor import Editor
from onnxport.passes.inputs import CHANNELS_FIRST
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.simplify.fusing import FUSE_BATCH_NORM
from onnxport.passes.standard import set_metadata, standard_passes
from onnxport.targets.kneron.chips import Chip, find_chip
from onnxport.targets.kneron.options import KneronOptions
from onnxport.targets.kneron.passes import arithmetic, pooling, resizing, shapes
from onnxport.targets.kneron.passes.repair import REPAIR, repair_pass
from onnxport.targets.kneron.passes.tail import tail_passes

DEFAULT_OPSET = 13


def kneron_passes(options: KneronOptions, job: Job) -> Iterator[Pass]:
    """Yield the rewrites of an export, in order."""
    chip = find_chip(options.chip)
    yield CHANNELS_FIRST
    yield from standard_passes(options, job, default_opset=DEFAULT_OPSET)
    if options.task:
        yield INFER_SHAPES
        yield from tail_passes(chip)
    if job.data.samples and options.simplify and REPAIR not in options.skip_pass:
        # The rewrites for the chip come after it, since they spell out the activation functions that it looks for.
        yield INFER_SHAPES
        yield repair_pass(chip, lambda: _chip_passes(chip, options))
    yield from _chip_passes(chip, options)


def _chip_passes(chip: Chip, options: KneronOptions) -> Iterator[Pass]:
    for stage in (
        arithmetic.activation_rules(chip),
        pooling.rules(chip),
        [*shapes.reduction_rules(chip), *resizing.rules(chip)],
        shapes.RULES,
        arithmetic.RULES,
    ):
        yield INFER_SHAPES
        yield from (rule.as_pass() for rule in stage)
    if options.simplify and FUSE_BATCH_NORM.name not in options.skip_pass:
        yield replace(FUSE_BATCH_NORM, name="fuse-new-batch-norm").as_pass()
    yield set_metadata(options.meta)
    yield FINISH


def _finish(model: Model, job: Job) -> str | None:
    """Give every node a name and every tensor a shape, since Kneron's tools want both."""
    editor = Editor(model.onnx)
    seen = {None, ""}
    named = 0
    for node in model.onnx.graph.all_nodes():
        if node.name in seen or str(node.name).isdigit():
            node.name = editor.name(f"{node.outputs[0].name}_{node.op_type.lower()}")
            named += 1
        seen.add(node.name)
    infer_shapes(model.onnx)
    values = [value for node in model.onnx.graph for value in node.outputs]
    unknown = [value.name for value in values if value.name and static_shape(value) is None]
    if unknown:
        job.warn(
            f"Kneron's compiler needs a fixed shape for every tensor, and these have none: "
            f"{some_of(source_names(unknown, model.onnx.graph))}."
        )
    return f"named {named} node(s)" if named else None


INFER_SHAPES = Pass("infer-shapes", lambda model, job: infer_shapes(model.onnx))
FINISH = Pass("name-nodes", _finish)
