"""`--save-samples`: keeping some of the source's answers in the bundle, for a check on the device."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from onnxport.core.job import Job
from onnxport.core.manifest import END_TO_END, STEP, WHOLE_MODEL
from onnxport.core.running import Reference
from onnxport.core.target import Artifacts
from onnxport.data.generated import MIN_SAMPLES
from onnxport.data.points import grid_step
from onnxport.formats.bundle import INDEX, StoredIndex, StoredSet
from onnxport.formats.npy import write_npy
from onnxport.precision import Precision
from onnxport.processing import Array
from onnxport.processing.points import Pillarize
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for
from onnxport.verification.criteria import Acceptance
from onnxport.verification.ranked.alignment import noise_levels
from onnxport.verification.ranked.pool import write_pool
from onnxport.verification.reference import Expected

_FOR_ROUNDING, _FOR_A_THRESHOLD = (8, 1 << 26), (200, 1 << 29)
"""The most samples and bytes. A device that quantises by itself needs many real samples for a narrow interval."""
_ADVICE = f"{INDEX} lists the stored samples. Run them on your board with: onnxport verify BUNDLE --on ssh://USER@HOST"


def save_samples(
    expected: Sequence[Expected], artifacts: Artifacts, folder: Path, acceptance: Acceptance, job: Job
) -> set[str]:
    """Store samples in `folder`, numbered in place of their file names. Returns the names of the new files."""
    earlier = {path.name for path in folder.iterdir()}
    on_a_device = [each for each in expected if each.reference.part != STEP]
    sets = [stored for each in on_a_device if (stored := _save(each, artifacts, folder, acceptance))]
    for stored in sets:
        for number, name in enumerate(stored.samples):
            if job.private.numbered(name) != name:
                stored.samples[number] = f"stored sample {number}"
    (folder / INDEX).write_text(StoredIndex(sets=sets).model_dump_json(indent=2) + "\n", encoding="utf-8")
    artifacts.advice.append(_ADVICE)
    return {path.name for path in folder.iterdir()} - earlier


def _save(answers: Expected, artifacts: Artifacts, folder: Path, acceptance: Acceptance) -> StoredSet | None:
    """Write the samples of one reference into `folder`, and return their index. None if it has no usable sample."""
    reference = answers.reference
    interface = artifacts.program.interface
    # A device rarely computes in fp32, which alone is fair to extreme inputs.
    fair = [index for index, sample in enumerate(answers.samples) if not sample.extreme]
    # A threshold is a share of all the samples, which a few of them need not meet.
    keep_all = any(candidate.precision.is_quantized for candidate in artifacts.candidates)
    stored = None
    size = 0
    groups = reference.rankings.groups if reference.rankings else []
    for number, index in enumerate(fair):
        sample = answers.samples[index]
        is_real = not sample.generated and reference.part in END_TO_END
        max_count, max_bytes = _FOR_A_THRESHOLD if is_real else _FOR_ROUNDING
        if not keep_all and number >= (MIN_SAMPLES if size > max_bytes else max_count):
            break
        inputs = sample.values
        expected = answers.outputs[index] if answers.outputs else {}
        # Pillars have lost their cells, which the scatter step needs.
        originals = inputs if isinstance(grid_step(interface.inputs), Pillarize) else {}
        if reference.part == WHOLE_MODEL:
            fed = feed_for(interface.inputs, inputs)
            inputs = {port.name: as_fed(port, fed[port.name]) for port in interface.inputs}
            expected = {port.key: expected[port.key] for port in interface.outputs if port.key in expected}
        if stored is None:
            stored = StoredSet(
                subject=reference.part,
                samples=[sample.name],
                inputs=list(map(str, inputs)),
                outputs=list(map(str, expected)),
                tasks={str(key): measure for key, measure in reference.interface.measures.items()},
                fixed_outputs=sorted(reference.fixed_outputs),
                originals=list(map(str, originals)),
                half_outputs=dict(reference.half_outputs),
                rankings=groups,
                mixes_rows=reference.mixes_rows,
                tie_limits=_tie_limits(reference, artifacts, acceptance) if groups else [],
            )
        else:
            stored.samples.append(sample.name)
        for role, tensors in (("input", inputs), ("original", originals), ("expected", expected)):
            for position, value in enumerate(tensors.values()):
                array = np.asarray(value, str if value.dtype == object else None, order="C")
                write_npy(folder / f"{stored.stem(number, role, position)}.npy", array)
                if role == "input" and reference.part in END_TO_END:  # What a device is fed.
                    (folder / f"{stored.stem(number, role, position)}.bin").write_bytes(array.tobytes())
                size += array.nbytes
        for group, limit in product(range(len(groups)), stored.tie_limits):
            if reference.rankings and (pools := list(reference.rankings.pools(sample, group, limit))):
                write_pool(folder / stored.pool_file(number, group, limit), pools[-1])
    return stored


def _tie_limits(reference: Reference, artifacts: Artifacts, acceptance: Acceptance) -> list[float]:
    """Return how far a later check may let scores move. A device may run an fp32 file in fp16."""
    precisions = {candidate.precision for candidate in artifacts.candidates}
    if not any(precision.is_quantized for precision in precisions):
        precisions.add(Precision.FP16)
    found = [
        acceptance.tolerances(precision, reference).computed_in(reference.coarsest_format) for precision in precisions
    ]
    # Under a threshold, the answers of a task decide alone.
    found = [each for each in found if not (each.has_threshold and reference.interface.answer_key)]
    return sorted(
        {r for each in found for r in noise_levels(each.limits.relative_l2, has_threshold=each.has_threshold)}
    )


def as_fed(port: Input, tensor: Array) -> Array:
    """Return a tensor in the type that the device takes: bytes, where it holds whole pixels for a uint8 input."""
    if port.dtype != "uint8" or tensor.dtype.kind != "f":
        return tensor
    # A sample that was given as a normalised tensor need not be whole pixels, and rounding would change its answer.
    pixels: Array = np.rint(tensor).clip(0, 255).astype(np.uint8)
    return pixels if np.allclose(pixels, tensor, rtol=0, atol=1e-4) else tensor.astype(np.float32)
