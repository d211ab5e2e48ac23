"""`verify`: comparing two models or bundles, whoever made them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxport.bundles import open_manifest, reopen
from onnxport.core.job import Job, temporary_job
from onnxport.core.manifest import Manifest, VerificationResult
from onnxport.core.model import MAIN, Model
from onnxport.core.options import Options
from onnxport.core.options.declare import is_file_option
from onnxport.core.options.lidar import VOXEL_OPTIONS
from onnxport.core.running import WHOLE_MODEL, Candidate, Reference, Run, Runner, Sample, Tensors
from onnxport.core.source import ImportedModel, TaskChoice
from onnxport.data.kinds import reader_for
from onnxport.data.points import voxelize_step
from onnxport.data.tensor import TensorReader
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import changed_files, is_bundle
from onnxport.formats.onnx import read_onnx
from onnxport.passes.domains import input_domains
from onnxport.passes.precision.as_written import as_written_candidates
from onnxport.processing import Cast
from onnxport.processing.points import Voxelize
from onnxport.program.ports import Interface
from onnxport.routes import find_source, find_target, name_of, refuse_options, source_options, targets_for
from onnxport.sources.dense import dense_samples
from onnxport.tasks import FALLBACK
from onnxport.tasks.choice import adopt_budget, task_of_bundle
from onnxport.verification.blame import locate
from onnxport.verification.checks import Verifier, verify_import
from onnxport.verification.coverage import Pair, add_coverage
from onnxport.verification.tolerances import with_budget_of

_ABOUT_THE_CHECK = {"samples", "tolerance", "precision", "min_agreement", "measure"}


@dataclass(frozen=True)
class _Side:
    """One of the two things compared, both as a reference and as a candidate."""

    interface: Interface
    references: list[Reference]
    candidates: list[Candidate]
    task: TaskChoice | None = None
    imported: ImportedModel | None = None
    graph: Callable[[], Model] | None = None
    """For looking inside, where there is one ONNX graph."""


def run_comparison(reference: Any, candidate: Any, options: Options) -> VerificationResult:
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
        # What a bundle stores was decided with options that a source is not given again, such as --classes.
        task = second.task if manifests[1] and not options.task else first.task
        adopt_budget(job, task or TaskChoice(FALLBACK))
        verifier = Verifier(first.references, job, task)
        evidence = verifier.judge(candidates)
        if first.graph and second.graph:
            ours = partial(_fed_like, second.graph, first.interface, job)
            add_coverage(evidence, Pair(first.graph(), ours, is_export=any(manifests)), verifier, candidates, job)
            if failed := [each for each in evidence.checks if each.verdict == "failed" and each.precision == "fp32"]:
                locate(evidence, failed[0], first.graph(), ours(), verifier, job)
        for imported in filter(None, (first.imported, second.imported)):
            if grounds := verify_import(imported, job):
                evidence.include(grounds)
        evidence.warnings = job.warnings
        evidence.doubt([*(manifests[1].doubts if manifests[1] else ()), *job.doubts])
    for folder, manifest in zip((reference, candidate), manifests, strict=True):
        if manifest and (changed := changed_files(folder, manifest)):
            evidence.warnings.append(f"Changed since the export to {folder.name}: {', '.join(changed)}.")
            unrun = _not_run(changed, manifest, evidence)
            if evidence.verdict == "passed" and unrun and folder is candidate:
                evidence.verdict = "failed"
                evidence.reason = f"{unrun[0]} cannot be run here, and is not the file that was exported."
    return evidence


def _not_run(files: list[str], manifest: Manifest, evidence: VerificationResult) -> list[str]:
    """Those of the bundle's files that a device loads and that no check has loaded."""
    main = str(manifest.target.file)
    if find_target(manifest.target.name).rebuild:  # A simulator runs a new build, for each stage of a chain.
        return [name for name in files if Path(name).suffix == Path(main).suffix]
    ran = {check.file for check in evidence.checks}
    return [name for name in files if name == main and name not in ran]


def _fed_like(graph: Callable[[], Model], reference: Interface, job: Job) -> Model:
    """The candidate's graph, taking the reference's samples."""
    model = graph()
    keys = _pair([port.key for port in model.inputs], [port.key for port in reference.inputs], "input", job)
    model.inputs = [port.model_copy(update={"source_name": keys.get(port.key)}) for port in model.inputs]
    return model


def _open(
    model: Any, own: Manifest | None, other: Manifest | None, job: Job, reference: Interface | None = None
) -> _Side:
    if own:
        return _open_bundle(model, own, other, job, is_candidate=reference is not None)
    if reference and (step := voxelize_step(reference.inputs)):
        return _open_for_voxels(model, other, job, step, reference)
    try:
        return _open_source(model, other, job)
    except OnnxportError:
        if reference is None or not reference.postprocess or len(reference.inputs) != 1:
            raise
    return _open_undecoded(model, job, reference)


def _open_undecoded(model: Any, job: Job, reference: Interface) -> _Side:
    """A candidate whose outputs no decoder can read, as when its scores are lost, gets the reference's host steps."""
    kept = {name: getattr(job.options, name) for name in job.options.given() & {*_ABOUT_THE_CHECK, "shape"}}
    side = _open_source(model, None, replace(job, options=Options.parse(kept)))
    inputs = [reference.inputs[0].model_copy(update={"name": side.interface.inputs[0].name, "source_name": None})]
    interface = Interface(inputs=inputs, outputs=side.interface.outputs)
    candidates = [replace(each, runner=each.runner.through(interface), interface=interface) for each in side.candidates]
    return _Side(interface, [], candidates)


def _open_for_voxels(model: Any, bundle: Manifest | None, job: Job, step: Voxelize, reference: Interface) -> _Side:
    """A candidate for a sparse network is given the reference's voxels, whatever it knows of them itself."""
    given = {name: getattr(job.options, name) for name in job.options.given() - VOXEL_OPTIONS}
    if find_source(model).options >= VOXEL_OPTIONS:
        given |= {name: getattr(step, name.removeprefix("point_")) for name in VOXEL_OPTIONS - {"preset"}}
        return _open_source(model, bundle, replace(job, options=Options.parse(given)))
    side = _open_source(model, None, replace(job, options=Options.parse(given)))
    # An ordinary ONNX file has no host steps. Its float input takes the features, and its integer one the cells.
    ports = sorted(side.interface.inputs, key=lambda port: "int" in str(port.dtype))
    if ["int" in str(port.dtype) for port in ports] != [False, True]:
        raise OnnxportError(f"{model} does not take voxel features and coordinates.", "Name a sparse backbone.")
    inputs = [
        theirs.model_copy(update={"name": ours.name, "preprocess": [theirs.preprocess[0], Cast(dtype=str(ours.dtype))]})
        for ours, theirs in zip(ports, reference.inputs, strict=True)
    ]
    interface = Interface(inputs=inputs, outputs=side.interface.outputs)
    candidates = [replace(each, runner=each.runner.through(interface), interface=interface) for each in side.candidates]
    return _Side(interface, [], candidates)


def _open_bundle(folder: Path, manifest: Manifest, other: Manifest | None, job: Job, *, is_candidate: bool) -> _Side:
    if other:
        refuse_options(job.options, frozenset(), "to two bundles")
    candidates = reopen(folder, manifest, job, simulate=is_candidate)
    first = candidates[0]
    is_whole = first.part == WHOLE_MODEL
    interface = first.interface if is_whole else manifest.interface_of(first.file)
    has_graph = is_whole and not manifest.stages and first.file.endswith(".onnx")

    def samples() -> list[Sample]:
        if not is_whole:
            raise OnnxportError(f"{folder} cannot be the reference.", "Name the model that it was made from.")
        reader = reader_for(interface.inputs, job)
        if has_graph and isinstance(reader, TensorReader):
            return dense_samples(interface.inputs, input_domains(graph()), first.runner, job)
        return reader.samples()

    def graph() -> Model:
        return Model({MAIN: read_onnx(folder / first.file).model}, interface.inputs, interface.outputs)

    reference, task = Reference(samples, first.runner, interface=first.interface), task_of_bundle(manifest, interface)
    if has_graph and not is_candidate:
        reference = replace(reference, graph=graph())
    return _Side(interface, [reference], candidates, task, graph=graph if has_graph else None)


def _open_source(model: Any, bundle: Manifest | None, job: Job) -> _Side:
    """Against a bundle, a source is read with the options that the bundle was made with."""
    source = find_source(model)
    targets = targets_for(source)
    target = next((each for each in targets if bundle and each.name == bundle.target.name), targets[0])
    honoured = source_options(source, target)
    if bundle is None or job.options.given() - _ABOUT_THE_CHECK:
        refuse_options(job.options, honoured, f"to {source.name} models")
    recorded = {
        name: value
        for name, value in (bundle.options if bundle else {}).items()
        if name in honoured and not is_file_option(Options, name)
    }
    # The file of --classes is gone, and it may have decided the task.
    if bundle and bundle.task and not bundle.task_assumed and any(port.classes for port in bundle.outputs):
        recorded["task"] = bundle.task
    options = Options.parse(recorded | {name: getattr(job.options, name) for name in job.options.given()})
    static = bundle is not None and target.static_shapes
    own_job = replace(job, target=target.name, options=options, static_shapes=static, precision=target.precisions[0])
    own_job.ships_processing = bundle is not None
    own_job.reduced_precision = bundle is not None and any(step.name == "cut-head" for step in bundle.steps)
    imported = source.load(model, own_job)
    candidates = [
        Candidate(name_of(model), each.runner, imported.precision, each.part, each.interface)
        for each in imported.references
        if each.runner
    ]
    candidates += as_written_candidates(imported.model, name_of(model), job.scratch)
    graph = imported.model.clone if imported.model.graphs.keys() == {MAIN} else None
    return _Side(imported.model.interface(), imported.references, candidates, imported.task, imported, graph)


def _renamed(candidate: Candidate, theirs: Interface, ours: Interface, job: Job) -> Candidate:
    """The candidate under the reference's names: matched by name where possible, and else by position."""
    if candidate.part != WHOLE_MODEL:
        return candidate
    inputs = _pair([port.key for port in ours.inputs], [port.key for port in theirs.inputs], "input", job)
    outputs = _pair([port.key for port in ours.outputs], [port.key for port in theirs.outputs], "output", job)
    if unfed := [port.key for port in ours.inputs if port.key not in inputs]:
        raise OnnxportError(
            f"The candidate takes {', '.join(unfed)}, and the reference has no such input.",
            "If it was cut, name the tensors where it starts with --inputs.",
        )
    if extra := [port.key for port in ours.outputs if port.key not in outputs]:
        job.warn(f"These outputs were not compared, because the reference does not have them: {', '.join(extra)}.")

    @contextmanager
    def open_renamed() -> Iterator[Run]:
        with candidate.runner.open() as run:

            def run_renamed(values: Tensors) -> Tensors:
                results = run(values | {name: values[other] for name, other in inputs.items() if other in values})
                return {outputs.get(name, name): value for name, value in results.items()}

            yield run_renamed

    interface = Interface(
        postprocess=candidate.interface.postprocess,
        inputs=[port.model_copy(update={"source_name": inputs[port.key]}) for port in candidate.interface.inputs],
        outputs=[
            port.model_copy(update={"source_name": outputs.get(port.key, port.key)})
            for port in candidate.interface.outputs
        ],
    )
    return replace(candidate, runner=Runner(candidate.runner.runtime, open_renamed), interface=interface)


def _pair(ours: list[str], theirs: list[str], what: str, job: Job) -> Mapping[str, str]:
    pairs = {name: name for name in ours if name in theirs}
    left, right = ([name for name in dict.fromkeys(names) if name not in pairs] for names in (ours, theirs))
    if len(left) == len(right):
        for name, other in zip(left, right, strict=True):
            job.warn(f"The candidate's {what} {name!r} was matched with {other!r} by position.")
            pairs[name] = other
    return pairs
