"""An export: load, rewrite, build, verify, publish."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from onnxport.budget import check_budget_options, needs_search, search
from onnxport.core.errors import OnnxportError, RunError
from onnxport.core.exhibit import Exhibit
from onnxport.core.manifest import Evidence, Exported, Manifest, Operators, SourceRecord, TargetRecord
from onnxport.core.options import Options, Precision
from onnxport.core.progress import log
from onnxport.core.route import Built, Job, Loaded, Pass, Source, Target
from onnxport.formats.bundle import REPORT, write_manifest
from onnxport.formats.files import record_files
from onnxport.formats.publish import Destination, claim, discard, refuse_overlap
from onnxport.report.html import render_report
from onnxport.routes import check_route, find_source, find_target, name_of
from onnxport.runtimes.worker import plain_log
from onnxport.verifier import Verifier
from onnxport.verifier.blame import blame
from onnxport.verifier.saving import save_samples

_LIBRARIES = ("onnxport", "onnx", "onnx-ir", "onnxruntime", "numpy")
_NOT_ASKED = "The files were not compared with the source (--no-verify)."


@dataclass
class _Outcome:
    built: Built
    evidence: Evidence
    exhibits: Sequence[Exhibit] = ()
    precision: Precision | None = None
    """Where it is not the target's own."""
    logs: list[Path] = field(default_factory=list)


def run_export(subject: Any, to: str, out: Path, options: Options) -> Exported:
    target, source = find_target(to), find_source(subject)
    check_route(source, target, options)
    check_budget_options(target, options)
    refuse_overlap(out, [subject] if isinstance(subject, Path) else [])
    with claim(out) as destination:
        job = Job(target.name, options, destination.scratch, target.static_shapes)
        with job.resources:
            target.check_options(job)
            log.info("Loading %s", name_of(subject))
            loaded = source.load(subject, job)
            refuse_overlap(out, loaded.files)
            hashing = job.resources.enter_context(ThreadPoolExecutor(1)).submit(record_files, loaded.files)
            operators = loaded.model.operators()
            try:
                outcome = _rewrite_build_verify(loaded, target, job, destination.staging)
            except RunError as error:
                failed = Evidence(verdict="failed", reason=f"{error.message} {error.hint}".strip())
                outcome = _Outcome(Built("", loaded.model.interface(), []), failed, logs=[*filter(None, [error.log])])
            log.info("Publishing")
            manifest = _manifest(subject, source, target, loaded, outcome, job)
            if manifest.verdict != "failed":
                manifest.files = record_files(sorted(destination.staging.iterdir()))
            manifest.source.files = hashing.result()
            manifest.operators = Operators(before=operators, after=loaded.model.operators())
        if manifest.verdict == "failed":
            return _publish_failure(manifest, outcome, destination, out)
        _publish(manifest, outcome, destination)
        discard(destination.failed)
        return Exported(**dict(manifest), path=out)


def _rewrite_build_verify(loaded: Loaded, target: Target, job: Job, folder: Path) -> _Outcome:
    def passes() -> Iterator[Pass]:
        yield from loaded.passes
        yield from target.passes(job)

    log.info("Rewriting")
    original = loaded.model.clone() if job.options.verify else None
    for step in passes():
        if change := step.run(loaded.model, job):
            job.record(step.name, change)

    if needs_search(target, job.options):
        kept, verifier = search(loaded, target, job, folder)
        built = kept.built or Built("", loaded.model.interface(), [])
        outcome = _Outcome(built, kept.evidence, kept.exhibits, kept.recipe.precision)
    else:
        verifier = Verifier(loaded.probes if original else [], job)
        log.info("Writing the files for %s", target.name)
        built = target.build(loaded.model, job, folder)
        evidence = verifier.judge(built.candidates) if original else Evidence(verdict="unchecked")
        outcome = _Outcome(built, evidence, list(verifier.exhibits))

    if job.options.save_samples and outcome.evidence.verdict != "failed":
        save_samples(verifier.answers, built, folder)
    outcome.logs = list(verifier.logs)
    if outcome.evidence.verdict == "unchecked" and not original:
        outcome.evidence.reason = _NOT_ASKED
    elif outcome.evidence.verdict == "failed" and original:
        blame(outcome.evidence, original, passes(), verifier, job)
    elif outcome.evidence.verdict == "unchecked" and loaded.unchecked:
        outcome.evidence.reason = loaded.unchecked
    return outcome


def _manifest(subject: Any, source: Source, target: Target, loaded: Loaded, outcome: _Outcome, job: Job) -> Manifest:
    built, precision = outcome.built, outcome.precision or target.precisions[0]
    samples = record_files(job.sample_files)
    return Manifest(
        **dict(outcome.evidence) | {"warnings": job.warnings},
        source=SourceRecord(kind=source.name, name=name_of(subject), samples=samples, **loaded.details),
        target=TargetRecord(name=target.name, precision=precision, file=built.main_file or None, **built.details),
        options=job.options.recorded(),
        versions={name: version(name) for name in _LIBRARIES} | loaded.versions | built.versions,
        inputs=built.interface.inputs,
        outputs=built.interface.outputs,
        companions=built.companions,
        advice=built.advice,
        steps=job.steps,
    )


def _publish(manifest: Manifest, outcome: _Outcome, destination: Destination) -> None:
    folder = destination.staging
    (folder / REPORT).write_text(render_report(manifest, outcome.exhibits), encoding="utf-8")
    manifest.files |= record_files([folder / REPORT])
    write_manifest(folder, manifest)
    destination.publish()


def _publish_failure(manifest: Manifest, outcome: _Outcome, bundle: Destination, out: Path) -> Exported:
    """The report and the logs, but no model: a wrong file that looks right does the most harm."""
    texts = {path.name: plain_log(path) for path in (*bundle.staging.glob("*.log"), *outcome.logs)}
    try:
        with claim(bundle.failed) as destination:
            for name, text in texts.items():
                (destination.staging / name).write_text(text, encoding="utf-8")
            manifest.files = record_files(destination.staging / name for name in texts)
            _publish(manifest, outcome, destination)
    except (OnnxportError, OSError) as error:
        manifest.warnings.append(f"The report could not be written: {error}")
    shown = out.with_name(f"{out.name}.failed") if out.name and not out.is_symlink() else bundle.failed
    return Exported(**dict(manifest), path=shown)
