"""Exact rewrites into the forms that Kneron's compiler prefers, and that the chosen chip takes."""

from collections.abc import Iterator
from dataclasses import replace

from onnxport.core.job import Job, Pass
from onnxport.passes.inputs import CHANNELS_FIRST
from onnxport.passes.simplify.fusing import FUSE_BATCH_NORM
from onnxport.passes.standard import set_metadata, standard_passes
from onnxport.targets.kneron.chips import find_chip
from onnxport.targets.kneron.options import KneronOptions
from onnxport.targets.kneron.passes import activations, arithmetic, pooling, reductions, resizing, shapes
from onnxport.targets.kneron.passes.finish import FINISH, INFER_SHAPES
from onnxport.targets.kneron.passes.tail import tail_to_host

DEFAULT_OPSET = 13


def kneron_passes(options: KneronOptions, job: Job) -> Iterator[Pass]:
    chip = find_chip(options.chip)
    yield CHANNELS_FIRST
    yield from standard_passes(options, job, default_opset=DEFAULT_OPSET)
    if options.task:
        yield from (INFER_SHAPES, *tail_to_host(chip))
    for stage in (
        activations.rules(chip),
        pooling.rules(chip),
        [*reductions.rules(chip), *resizing.rules(chip)],
        shapes.RULES,
        arithmetic.RULES,
    ):
        yield INFER_SHAPES
        yield from (rule.as_pass() for rule in stage)
    if options.simplify and FUSE_BATCH_NORM.name not in options.skip_pass:
        yield replace(FUSE_BATCH_NORM, name="fuse-new-batch-norm").as_pass()
    yield from (set_metadata(options.meta), FINISH)
