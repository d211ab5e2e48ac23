"""`verify`: comparing two models or bundles, whoever made them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxport.bundles import open_manifest, reopen
from onnxport.core.job import Constraints, Job, temporary_job
from onnxport.core.manifest import STEP, WHOLE_MODEL, Manifest, VerificationResult
from onnxport.core.model import Model
from onnxport.core.running import Candidate, Reference, Run, Runner, Sample
from onnxport.core.source import ImportedModel, TaskChoice
from onnxport.core.streams import around_a_step, streamed
from onnxport.core.target import SimulatedTarget
from onnxport.data.kinds import reader_for
from onnxport.data.points import voxelize_step
from onnxport.data.tensor import TensorReader
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import changed_files, is_bundle
from onnxport.formats.onnx import read_onnx
from onnxport.keywords import named_task
from onnxport.options import Options
from onnxport.options.commands import VerifyOptions
from onnxport.options.general import AUTO, DataOptions
from onnxport.options.lidar import VoxelOptions
from onnxport.passes.domains import input_domains
from onnxport.passes.precision.as_written import as_written_candidates
from onnxport.precision import Precision
from onnxport.processing import Cast, Key, Step, Tensors
from onnxport.processing.heads import Head
from onnxport.processing.points import Voxelize
from onnxport.processing.text_lines import DecodeLine
from onnxport.program.application import FINDER
from onnxport.program.ports import Interface
from onnxport.routes import find_source, find_target, keywords_on_route, name_of, targets_for
from onnxport.sources.dense import dense_samples
from onnxport.tasks.choice import task_of_bundle
from onnxport.verification.blame import add_first_divergence
from onnxport.verification.checks import Verifier, verify_import
from onnxport.verification.coverage import GraphPair, add_coverage
from onnxport.verification.criteria import Acceptance, with_threshold_of

_ABOUT_THE_CHECK = frozenset(VerifyOptions.keywords()) - {"task"}


@dataclass(frozen=True)
class _Side:
    """One of the two things compared, both as a reference and as a candidate."""

    interface: Interface
    references: list[Reference]
    candidates: list[Candidate]
    task: TaskChoice | None = None
    imported: ImportedModel | None = None
    graph: Callable[[], Model] | None = None
    """Gives the model as a graph, for looking inside. None unless it is one ONNX graph."""


def run_comparison(reference: Any, candidate: Any, options: Options) -> VerificationResult:
    """Compare two models or bundles, each a path or a Python object, and return the verdict."""
    manifests = [
        open_manifest(side) if isinstance(side, Path) and is_bundle(side) else None for side in (reference, candidate)
    ]
    for side, manifest in zip((reference, candidate), manifests, strict=True):
        if manifest and manifest.application:
            raise OnnxportError(
                f"{side} is an application, and this compares two single models.",
                f"Name one stage, such as {side / FINDER}. `onnxport build --force` compares the final answer again.",
            )
    asked = options.select(VerifyOptions)
    if asked.precision == AUTO:
        raise OnnxportError("--precision auto does not apply to verify.", "Name the candidate's number format.")
    options = with_threshold_of(manifests[1], options)
    constraints = Constraints(may_quantize=bool(asked.precision and asked.precision.is_quantized))
    with temporary_job(options.select(DataOptions), constraints) as job:
        first = _open(reference, manifests[0], manifests[1], options, job)
        second = _open(candidate, manifests[1], manifests[0], options, job, first.interface)
        _require_one_sample_rate(first.interface, second.interface)
        candidates = [_renamed(each, first.interface, second.interface, job) for each in second.candidates]
        if asked.precision:
            candidates = [replace(each, precision=asked.precision) for each in candidates]
        # What a bundle stores was decided with options that a source is not given again, such as --classes.
        task = second.task if manifests[1] and not asked.task else first.task
        verifier = Verifier(first.references, Acceptance.of(options, task), job, task)
        verification = verifier.verify(candidates)
        if first.graph and second.graph:
            source_graph = first.graph()
            candidate_graph = partial(_fed_like, second.graph, first.interface, job)
            add_coverage(
                verification,
                GraphPair(source_graph, candidate_graph, is_export=any(manifests)),
                verifier,
                candidates,
                job,
            )
            in_fp32 = [check for check in verification.checks if check.precision is Precision.FP32]
            of_the_graph = [check for check in in_fp32 if check.subject == source_graph.graph_part]
            if failed := [check for check in of_the_graph if check.verdict == "failed"]:
                add_first_divergence(verification, failed[0], first.graph(), candidate_graph(), verifier, job)
        for imported in (first.imported, second.imported):
            if imported and (of_the_import := verify_import(imported, verifier.acceptance, job)):
                verification.include(of_the_import)
        verification.warnings = job.warnings
        stored_doubts = manifests[1].doubts if manifests[1] else []
        verification.doubt([*stored_doubts, *job.doubts])
    for folder, manifest in zip((reference, candidate), manifests, strict=True):
        if manifest and (changed := changed_files(folder, manifest)):
            verification.warnings.append(f"Changed since the export to {folder.name}: {', '.join(changed)}.")
            unrun = _not_run(changed, manifest, verification)
            if verification.verdict == "passed" and unrun and folder is candidate:
                verification.verdict = "failed"
                verification.reason = f"{unrun[0]} cannot be run here, and is not the file that was exported."
    return verification


def _require_one_sample_rate(*sides: Interface) -> None:
    """Both sides are fed the same samples, so one of them would hear the audio at a wrong speed."""
    rates = sorted({port.sample_rate for side in sides for port in side.inputs if port.sample_rate})
    if len(rates) > 1:
        raise OnnxportError(
            f"One model takes audio at {rates[0]} Hz, and the other at {rates[1]} Hz.",
            "Compare models of one sample rate. `onnxport run` gives the answers of each.",
        )


def _not_run(files: list[str], manifest: Manifest, verification: VerificationResult) -> list[str]:
    """Return those of the bundle's `files` that a device loads and that no check has loaded."""
    main = str(manifest.target.file)
    if isinstance(find_target(manifest.target.name), SimulatedTarget):
        # A simulator runs a new build, for each stage of a chain.
        return [name for name in files if Path(name).suffix == Path(main).suffix]
    ran = {check.file for check in verification.checks}
    return [name for name in files if name == main and name not in ran]


def _fed_like(graph: Callable[[], Model], reference: Interface, job: Job) -> Model:
    """Return the candidate's graph, with its inputs matched to those of the reference."""
    model = graph()
    keys = _match_names([port.key for port in model.inputs], [port.key for port in reference.inputs], "input", job)
    model.inputs = [port.model_copy(update={"source_name": keys.get(port.key)}) for port in model.inputs]
    return model


def _open(
    model: Any,
    own: Manifest | None,
    other: Manifest | None,
    options: Options,
    job: Job,
    reference: Interface | None = None,
) -> _Side:
    """Open one side of the comparison.

    `own` and `other` are the manifests of this side and of the other one, where those are bundles. `reference` is the
    reference's interface, and is only given when the candidate is opened.
    """
    if own and other:
        options.refuse_others(VerifyOptions.keywords(), "to two bundles")
    if own:
        return _open_bundle(model, own, job, is_candidate=reference is not None)
    if reference and (step := voxelize_step(reference.inputs)):
        return _open_for_voxels(model, other, options, job, step, reference)
    try:
        return _open_source(model, other, options, job)
    except OnnxportError:
        if reference is None or not reference.postprocess or len(reference.inputs) != 1:
            raise
    return _open_undecoded(model, options, job, reference)


def _open_undecoded(model: Any, options: Options, job: Job, reference: Interface) -> _Side:
    """Open a candidate whose outputs no decoder can read, as when its scores are lost, with the reference's steps."""
    kept = {name: value for name, value in options.given().items() if name in {*_ABOUT_THE_CHECK, "shape"}}
    side = _open_source(model, None, options.parse(kept), job)
    inputs = [reference.inputs[0].model_copy(update={"name": side.interface.inputs[0].name, "source_name": None})]
    interface = Interface(inputs=inputs, outputs=side.interface.outputs)
    candidates = [replace(each, runner=each.runner.through(interface), interface=interface) for each in side.candidates]
    return _Side(interface, [], candidates)


def _open_for_voxels(
    model: Any, bundle: Manifest | None, options: Options, job: Job, step: Voxelize, reference: Interface
) -> _Side:
    """Open a candidate for a sparse network so that it takes the reference's voxels, whatever its own settings."""
    given = {name: value for name, value in options.given().items() if name not in VoxelOptions.keywords()}
    if issubclass(find_source(model).options, VoxelOptions):
        voxels = {"point_range": step.range, **step.model_dump(include={"voxel_size", "max_points", "max_voxels"})}
        return _open_source(model, bundle, options.parse(given | voxels), job)
    side = _open_source(model, None, options.parse(given), job)
    # An ordinary ONNX file has no processing steps. Its float input takes the features, and its integer one the cells.
    ports = sorted(side.interface.inputs, key=lambda port: "int" in str(port.dtype))
    if ["int" in str(port.dtype) for port in ports] != [False, True]:
        raise OnnxportError(f"{model} does not take voxel features and coordinates.", "Name a sparse backbone.")
    inputs = [
        reference_port.model_copy(
            update={
                "name": own_port.name,
                "preprocess": [reference_port.preprocess[0], Cast(dtype=str(own_port.dtype))],
            }
        )
        for own_port, reference_port in zip(ports, reference.inputs, strict=True)
    ]
    interface = Interface(inputs=inputs, outputs=side.interface.outputs)
    candidates = [replace(each, runner=each.runner.through(interface), interface=interface) for each in side.candidates]
    return _Side(interface, [], candidates)


def _open_bundle(folder: Path, manifest: Manifest, job: Job, *, is_candidate: bool) -> _Side:
    candidates = reopen(folder, manifest, job, simulate=is_candidate)
    first = candidates[0]
    is_whole = first.part == WHOLE_MODEL
    interface = first.interface if is_whole else manifest.program.networks[first.file]
    has_graph = is_whole and not manifest.stages and not first.step and first.file.endswith(".onnx")

    def samples() -> list[Sample]:
        if not is_whole:
            raise OnnxportError(f"{folder} cannot be the reference.", "Name the model that it was made from.")
        reader = reader_for(interface.inputs, job)
        if has_graph and isinstance(reader, TensorReader):
            return dense_samples(interface.inputs, input_domains(graph()), first.runner, job)
        return reader.samples()

    def graph() -> Model:
        return Model.of(read_onnx(folder / first.file).model, interface.inputs, interface.outputs)

    reference = Reference(samples, first.runner, interface=first.interface)
    task = task_of_bundle(manifest, interface)
    if has_graph and not is_candidate:
        reference = replace(reference, graph=graph())
    return _Side(interface, [reference], candidates, task, graph=graph if has_graph else None)


def _open_source(model: Any, bundle: Manifest | None, options: Options, job: Job) -> _Side:
    """Load a model that is not a bundle. Against a `bundle`, it gets the options that the bundle was made with."""
    source = find_source(model)
    targets = targets_for(source)
    target = next((each for each in targets if bundle and each.name == bundle.target.name), targets[0])
    honoured = keywords_on_route(source, target)
    if bundle is None or options.given().keys() - _ABOUT_THE_CHECK:
        options.refuse_others({*honoured, *VerifyOptions.keywords()}, f"to {source.name} models")
    options = options.parse(_recorded_options(bundle, honoured, options) | options.given())
    constraints = replace(
        job.constraints,
        target=target.name,
        default_precision=target.precisions[0],
        static_shapes=bundle is not None and target.static_shapes,
        # Where a bundle has had its head cut off, the source must be cut too.
        reduced_precision=bundle is not None and any(map(_follows_a_cut, bundle.postprocess)),
        ships_processing=bundle is not None,
    )
    own_job = replace(job, data=options.select(DataOptions), constraints=constraints)
    imported = source.load(model, options.select(source.options, named_task=named_task(options)), own_job)
    loop = imported.model.stream
    candidates = [
        Candidate(name_of(model), each.runner, imported.precision, each.part, each.interface)
        for each in imported.references
        if each.runner and (loop is None or each.part == STEP)
    ]
    candidates += as_written_candidates(imported.model, name_of(model), job.scratch)
    interface = imported.model.interface()
    if loop:
        candidates = [streamed(replace(each, part=WHOLE_MODEL), loop) for each in candidates]
        interface = around_a_step(interface, loop).interface
    graph = imported.model.clone if imported.model.is_one_graph else None
    return _Side(interface, imported.references, candidates, imported.task, imported, graph)


def _follows_a_cut(step: Step) -> bool:
    return isinstance(step, Head) or (isinstance(step, DecodeLine) and step.logits)


def _recorded_options(bundle: Manifest | None, honoured: set[str], options: Options) -> dict[str, Any]:
    """Return the bundle's options that the source takes. A manifest holds no paths, so files are left out."""
    if bundle is None:
        return {}
    own = {*honoured, "task"} - _ABOUT_THE_CHECK
    recorded = {name: value for name, value in bundle.options.items() if name in own and not options.is_file(name)}
    # The file of --classes is gone, and it may have decided the task. So may the metadata, in an export.
    is_decided = bundle.postprocess or any(port.classes for port in bundle.outputs)
    if bundle.task and not bundle.task_assumed and is_decided:
        recorded["task"] = bundle.task
    return recorded


def _renamed(candidate: Candidate, reference: Interface, own: Interface, job: Job) -> Candidate:
    """Return the candidate with its inputs and outputs under the reference's names."""
    if candidate.part != WHOLE_MODEL:
        return candidate
    inputs = _match_names([port.key for port in own.inputs], [port.key for port in reference.inputs], "input", job)
    outputs = _match_names([port.key for port in own.outputs], [port.key for port in reference.outputs], "output", job)
    if unfed := [port.key for port in own.inputs if port.key not in inputs]:
        raise OnnxportError(
            f"The candidate takes {', '.join(unfed)}, and the reference has no such input.",
            "If it was cut, name the tensors where it starts with --inputs.",
        )
    if extra := [port.key for port in own.outputs if port.key not in outputs]:
        job.warn(f"These outputs were not compared, because the reference does not have them: {', '.join(extra)}.")

    @contextmanager
    def open_renamed() -> Iterator[Run]:
        with candidate.runner.open() as run:

            def run_renamed(values: Tensors) -> Tensors:
                results = run(values | {name: values[other] for name, other in inputs.items() if other in values})
                return {_renamed_key(key, outputs): value for key, value in results.items()}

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


def _renamed_key(key: Key, names: Mapping[str, str]) -> Key:
    return names.get(key, key) if isinstance(key, str) else key


def _match_names(candidate_names: list[str], reference_names: list[str], what: str, job: Job) -> Mapping[str, str]:
    """Map the candidate's names to the reference's: by name where possible, and else by position.

    `what` is "input" or "output", for the warning.
    """
    pairs = {name: name for name in candidate_names if name in reference_names}
    left, right = (
        [name for name in dict.fromkeys(names) if name not in pairs] for names in (candidate_names, reference_names)
    )
    if len(left) == len(right):
        for name, other in zip(left, right, strict=True):
            job.warn(f"The candidate's {what} {name!r} was matched with {other!r} by position.")
            pairs[name] = other
    return pairs
