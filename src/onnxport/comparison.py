"""`verify`: comparing two models or bundles, whoever made them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError
from onnxport.core.interface import Interface
from onnxport.core.manifest import Evidence, Manifest
from onnxport.core.model import MAIN, Model
from onnxport.core.options import Options
from onnxport.core.options.declare import is_file_option
from onnxport.core.options.lidar import VOXEL_OPTIONS
from onnxport.core.route import Job, temporary_job
from onnxport.core.running import WHOLE_MODEL, Candidate, Probe, Run, Runner, Sample, Tensors, with_labels
from onnxport.core.steps import Cast
from onnxport.core.steps.points import Voxelize
from onnxport.formats.bundle import changed_files, is_bundle
from onnxport.formats.onnx import read_onnx
from onnxport.formats.samples.points import point_samples, voxelize_step
from onnxport.routes import find_source, find_target, name_of, refuse_options
from onnxport.sources.dense import dense_samples
from onnxport.usage.inputs import before_steps
from onnxport.usage.opening import open_manifest
from onnxport.verifier import Verifier
from onnxport.verifier.blame import locate
from onnxport.verifier.standard import with_budget_of

_ABOUT_THE_CHECK = {"samples", "tolerance", "precision", "min_agreement", "measure"}


@dataclass(frozen=True)
class _Side:
    """One of the two things compared, both as a reference and as a candidate."""

    interface: Interface
    probes: list[Probe]
    candidates: list[Candidate]
    graph: Callable[[], Model] | None = None
    """For looking inside, where there is one ONNX graph."""


def run_comparison(reference: Any, candidate: Any, options: Options) -> Evidence:
    manifests = [
        open_manifest(side) if isinstance(side, Path) and is_bundle(side) else None for side in (reference, candidate)
    ]
    if options.precision == "auto":
        raise OnnxportError("--precision auto does not apply to verify.", "Name the candidate's number format.")
    with temporary_job("", with_budget_of(manifests[1], options)) as job:
        first = _open(reference, manifests[0], manifests[1], job)
        second = _open(candidate, manifests[1], manifests[0], job, first.interface)
        candidates = [_renamed(each, first.interface, second.interface, job) for each in second.candidates]
        if options.precision:
            candidates = [replace(each, precision=options.precision) for each in candidates]
        verifier = Verifier(first.probes, job)
        evidence = verifier.judge(candidates)
        failed = [check for check in evidence.checks if check.verdict == "failed" and check.precision == "fp32"]
        if failed and first.graph and second.graph:
            ours = second.graph()
            keys = _pair(
                [port.key for port in ours.inputs], [port.key for port in first.interface.inputs], "input", job
            )
            ours.inputs = [port.model_copy(update={"source_name": keys.get(port.key)}) for port in ours.inputs]
            locate(evidence, failed[0], first.graph(), ours, verifier, job)
    for folder, manifest in zip((reference, candidate), manifests, strict=True):
        if manifest and (changed := changed_files(folder, manifest)):
            evidence.warnings.append(f"Changed since the export to {folder.name}: {', '.join(changed)}.")
            ran = {check.file for check in evidence.checks}
            if evidence.verdict == "passed" and manifest.target.file in set(changed) - ran and folder is candidate:
                evidence.verdict = "failed"
                evidence.reason = f"{manifest.target.file} cannot be run here, and is not the file that was exported."
    return evidence


def _open(
    subject: Any, own: Manifest | None, other: Manifest | None, job: Job, reference: Interface | None = None
) -> _Side:
    if own:
        return _open_bundle(subject, own, other, job)
    if reference and (step := voxelize_step(reference.inputs)):
        return _open_for_voxels(subject, other, job, step, reference)
    return _open_source(subject, other, job)


def _open_for_voxels(subject: Any, bundle: Manifest | None, job: Job, step: Voxelize, reference: Interface) -> _Side:
    """A candidate for a sparse network is given the reference's voxels, whatever it knows of them itself."""
    given = {name: getattr(job.options, name) for name in job.options.given() - VOXEL_OPTIONS}
    routes = find_source(subject).routes
    if all(honoured >= VOXEL_OPTIONS for honoured in routes.values()):
        given |= {name: getattr(step, name.removeprefix("point_")) for name in VOXEL_OPTIONS - {"preset"}}
        return _open_source(subject, bundle, replace(job, options=Options.parse(given)))
    side = _open_source(subject, None, replace(job, options=Options.parse(given)))
    # An ordinary ONNX file has no host steps. Its float input takes the features, and its integer one the cells.
    ports = sorted(side.interface.inputs, key=lambda port: "int" in str(port.dtype))
    if ["int" in str(port.dtype) for port in ports] != [False, True]:
        raise OnnxportError(f"{subject} does not take voxel features and coordinates.", "Name a sparse backbone.")
    inputs = [
        theirs.model_copy(update={"name": ours.name, "preprocess": [theirs.preprocess[0], Cast(dtype=str(ours.dtype))]})
        for ours, theirs in zip(ports, reference.inputs, strict=True)
    ]
    interface = Interface(inputs=inputs, outputs=side.interface.outputs)
    return _Side(interface, [], [replace(each, runner=each.runner.through(interface)) for each in side.candidates])


def _open_bundle(folder: Path, manifest: Manifest, other: Manifest | None, job: Job) -> _Side:
    if other:
        refuse_options(job.options, frozenset(), "to two bundles")
    candidates = find_target(manifest.target.name).reopen(folder, manifest, job)
    interface = manifest.interface_of(candidates[0].file)
    # Samples are fitted to the source's side of the host steps, which a tensor's own steps would obscure.
    ports = [before_steps(port) for port in interface.inputs]

    def samples() -> list[Sample]:
        if step := voxelize_step(interface.inputs):
            return point_samples(step, job)
        if any(port.kind not in ("tensor", "image") for port in ports):
            raise OnnxportError(f"{folder} cannot be the reference.", "Name the model that it was made from.")
        return dense_samples(ports, job, {})

    def graph() -> Model:
        return Model({MAIN: read_onnx(folder / candidates[0].file).model}, interface.inputs, interface.outputs)

    probe = Probe(samples, candidates[0].runner, tasks=candidates[0].tasks)
    return _Side(interface, [probe], candidates, graph if candidates[0].subject == WHOLE_MODEL else None)


def _open_source(subject: Any, bundle: Manifest | None, job: Job) -> _Side:
    """Against a bundle, a source is read with the options that the bundle was made with."""
    source = find_source(subject)
    target = bundle.target.name if bundle and bundle.target.name in source.routes else next(iter(source.routes))
    honoured = source.routes[target]
    if bundle is None or job.options.given() - _ABOUT_THE_CHECK:
        refuse_options(job.options, honoured, f"to {source.name} models")
    recorded = {
        name: value
        for name, value in (bundle.options if bundle else {}).items()
        if name in honoured and not is_file_option(Options, name)
    }
    options = Options.parse(recorded | {name: getattr(job.options, name) for name in job.options.given()})
    static = bundle is not None and find_target(target).static_shapes
    loaded = source.load(subject, replace(job, target=target, options=options, static_shapes=static))
    candidates = [
        Candidate(
            name_of(subject), probe.reference, loaded.details.get("precision", "fp32"), probe.subject, probe.tasks
        )
        for probe in loaded.probes
        if probe.reference
    ]
    graph = loaded.model.clone if MAIN in loaded.model.graphs else None
    return _Side(loaded.model.interface(), loaded.probes, candidates, graph)


def _renamed(candidate: Candidate, theirs: Interface, ours: Interface, job: Job) -> Candidate:
    """The candidate under the reference's names: matched by name where possible, and else by position."""
    if candidate.subject != WHOLE_MODEL:
        return candidate
    inputs = _pair([port.key for port in ours.inputs], [port.key for port in theirs.inputs], "input", job)
    outputs = _pair([port.key for port in ours.outputs], [port.key for port in theirs.outputs], "output", job)
    if unfed := [port.key for port in ours.inputs if port.key not in inputs]:
        raise OnnxportError(
            f"The candidate takes {', '.join(unfed)}, and the reference has no such input.",
            "If it was cut, name the tensors where it starts with --inputs.",
        )
    if extra := [port.key for port in ours.outputs if port.key not in outputs]:
        job.warn(f"Not compared, as the reference has no such output: {', '.join(extra)}.")

    @contextmanager
    def open_renamed() -> Iterator[Run]:
        with candidate.runner.open() as run:

            def run_renamed(values: Tensors) -> Tensors:
                results = run({name: values[other] for name, other in inputs.items()})
                return with_labels({outputs.get(name, name): value for name, value in results.items()}, theirs, values)

            yield run_renamed

    tasks = {outputs.get(name, name): task for name, task in candidate.tasks.items()}
    return replace(candidate, runner=Runner(candidate.runner.runtime, open_renamed), tasks=tasks)


def _pair(ours: list[str], theirs: list[str], what: str, job: Job) -> Mapping[str, str]:
    pairs = {name: name for name in ours if name in theirs}
    left, right = ([name for name in dict.fromkeys(names) if name not in pairs] for names in (ours, theirs))
    if len(left) == len(right):
        for name, other in zip(left, right, strict=True):
            job.warn(f"The candidate's {what} {name!r} was matched with {other!r} by position.")
            pairs[name] = other
    return pairs
