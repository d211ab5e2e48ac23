"""An ONNX file that is ready for Kneron's toolchain, which does not run here."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from onnxport.core.job import Job, Pass
from onnxport.core.manifest import Manifest
from onnxport.core.model import Model
from onnxport.core.records import Finding, Findings, finding_sentences
from onnxport.core.running import Candidate
from onnxport.core.target import Artifacts, CheckingTarget
from onnxport.errors import OnnxportError
from onnxport.formats.onnx import read_onnx, write_onnx
from onnxport.options.dense import ShapeOptions
from onnxport.passes.editor import Editor
from onnxport.passes.fix_shapes import fix_shapes
from onnxport.passes.inputs import normalized_inputs
from onnxport.passes.shapes import infer_shapes
from onnxport.passes.standard import check_rewrite_options
from onnxport.processing import ChannelOrder, Normalize
from onnxport.processing.base import optional
from onnxport.program import Program
from onnxport.targets.kneron.chips import Chip, find_chip
from onnxport.targets.kneron.code import CODE, LIBRARY
from onnxport.targets.kneron.limits import OPSETS, faulty_nodes, findings_of, megabytes_at_8_bits
from onnxport.targets.kneron.options import KneronOptions
from onnxport.targets.kneron.passes import kneron_passes
from onnxport.targets.kneron.passes.arithmetic import channels_of, norm_operands
from onnxport.targets.kneron.passes.repair import REPAIR
from onnxport.targets.onnx_file import load_onnx, onnx_candidate

PIXEL_OFFSET = 128


class _Details(BaseModel):
    chip: str
    opset: int | None
    pixel_offset: int | None = optional()
    channel_order: str | None = optional()
    findings: list[Finding] = []
    megabytes_at_8_bits: float = 0


def _next_step(chip: Chip, file: str) -> str:
    return (
        f"Kneron's compiler did not run. In their toolchain, pass {file} through kneronnxopt.optimize, then "
        f'ktc.ModelConfig(..., "{chip.name[2:]}", onnx_model=...), its analysis() and ktc.compile(). '
        "For a detector, give analysis() percentage=1.0 and percentage_16b=1.0, or it clips the highest scores."
    )


class Kneron(CheckingTarget[KneronOptions]):
    name = "kneron"
    options = KneronOptions
    static_shapes = True
    is_quantized_later = True
    reads_samples = True
    checked_in = "onnxruntime. Kneron's compiler does not run."
    caveats = ("Kneron's compiler and its quantisation, which come after this file.",)
    code = CODE
    libraries = (LIBRARY.name,)

    def validate(self, options: KneronOptions) -> None:
        find_chip(options.chip)
        check_rewrite_options(options, self.name, OPSETS[-1], [REPAIR])

    def passes(self, options: KneronOptions, job: Job) -> Iterator[Pass]:
        return kneron_passes(options, job)

    def compile(self, model: Model, options: KneronOptions, job: Job, folder: Path) -> Artifacts:
        if model.unfit_for_int8:
            cause = model.unfit_for_int8[0]
            raise OnnxportError(cause, "End the graph where boxes and scores are apart, with --outputs.")
        chip = find_chip(options.chip)
        file = f"{options.name}.onnx"
        details = _Details(chip=chip.name, opset=model.onnx.opset_imports.get(""))
        advice = [_next_step(chip, file)]
        unbaked = {}
        if options.bake_normalization:
            write_onnx(model.onnx, folder / f"{options.name}.unbaked.onnx")
            unbaked[f"{options.name}.unbaked.onnx"] = model.interface()
            job.record("bake-normalization", bake_normalization(model))
            steps = [step for port in model.inputs for step in port.preprocess]
            order = next(step.order for step in steps if isinstance(step, ChannelOrder))
            details.pixel_offset, details.channel_order = PIXEL_OFFSET, order
            advice.insert(0, f"{file} takes {order.upper()} pixels minus {PIXEL_OFFSET}, for calibration too.")
        write_onnx(model.onnx, folder / file)

        details.findings = findings_of(model.onnx, chip)
        details.megabytes_at_8_bits = megabytes_at_8_bits(model.onnx)
        for line in finding_sentences(details.findings):
            job.warn(line)
        program = Program(networks={file: model.interface(), **unbaked}, body=[file])
        candidates = [
            onnx_candidate(folder, Program.chain({name: interface}), name)
            for name, interface in program.networks.items()
        ]
        return Artifacts(program, file, [file], candidates, details=details, advice=advice)

    def load(self, folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
        return load_onnx(folder, manifest, job)

    def findings(self, manifest: Manifest) -> list[Finding]:
        return manifest.target.details(_Details).findings

    def check(self, path: Path, options: KneronOptions, shapes: ShapeOptions, job: Job) -> Findings:
        chip = find_chip(options.chip)
        model = Model.of(read_onnx(path).model)
        fix_shapes(model, shapes.shape, job.with_constraints(static_shapes=False))
        infer_shapes(model.onnx)
        size = f"{megabytes_at_8_bits(model.onnx):.1f} MB at 8 bits"
        if chip.megabytes:
            size += f", and the chip has {chip.megabytes} MB"
        basis = f"{path.name} was checked against {chip.source}, for the {chip}. Its weights take {size}."
        findings = findings_of(model.onnx, chip, _rewritten_by_export(model, options, shapes, job))
        return Findings(target=self.name, basis=f"{basis} {_next_step(chip, path.name)}", findings=findings)


def _rewritten_by_export(model: Model, options: KneronOptions, shapes: ShapeOptions, job: Job) -> set[str | None]:
    """The outputs of the refused nodes that an export would rewrite into ones that the chip takes."""
    trial = model.clone()
    chip = find_chip(options.chip)
    job = replace(job, warnings=[], doubts=[])
    with suppress(OnnxportError):
        fix_shapes(trial, shapes.shape, job)
        for step in kneron_passes(options, job):
            step.run(trial, job)
        before = {node.outputs[0].name for node, _ in faulty_nodes(model.onnx, chip)}
        after = {node.outputs[0].name for node, _ in faulty_nodes(trial.onnx, chip)}
        # A node that an export writes out as several counts only if all of those run.
        return {name for name in before if not any(f"{left}_".startswith(f"{name}_") for left in after)}
    return set()


TARGET = Kneron()


def bake_normalization(model: Model) -> str:
    """Put each input's normalisation into the graph as a BatchNormalization. Returns the change, in words.

    The NPU takes signed bytes, so its hardware subtracts 128 from each pixel. The baked model starts from that.
    """
    editor, baked = Editor(model.onnx), []
    for port, step, node in normalized_inputs(model, editor):
        if not (channels := channels_of(node.outputs[0])):
            raise OnnxportError(f"--bake-normalization needs {port.name!r} in float32.", "Export the model in float32.")
        mean, std = np.array(step.mean), np.array(step.std)
        operands = norm_operands(channels, 1 / std, (PIXEL_OFFSET - mean) / std)
        editor.replace_op(node, "BatchNormalization", node.inputs[0], *operands)
        node.name = editor.name(f"{port.name}_scale_shift_bn")
        port.preprocess[port.preprocess.index(step)] = Normalize(mean=[PIXEL_OFFSET] * channels, std=[1] * channels)
        baked.append(port.name)
    return f"{', '.join(baked)} now takes each pixel minus {PIXEL_OFFSET}"
