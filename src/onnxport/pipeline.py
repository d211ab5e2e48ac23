"""An export: load, rewrite, build, verify, publish."""

from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError, RunError
from onnxport.core.manifest import Evidence, Exported, Manifest, SourceRecord, TargetRecord
from onnxport.core.options import Options
from onnxport.core.progress import log
from onnxport.core.route import Built, Job, Loaded, Source, Target
from onnxport.formats.bundle import REPORT, write_manifest
from onnxport.formats.files import record_files
from onnxport.formats.publish import Destination, claim, discard, refuse_overlap
from onnxport.report.html import render_report
from onnxport.routes import check_route, find_source, find_target
from onnxport.runtimes.worker import plain_log
from onnxport.verifier import Verifier
from onnxport.verifier.blame import blame

_LIBRARIES = ("onnxport", "onnx", "onnx-ir", "onnxruntime", "numpy")
_NOT_ASKED = "The files were not compared with the source (--no-verify)."


def run_export(subject: Any, to: str, out: Path, options: Options) -> Exported:
    target, source = find_target(to), find_source(subject)
    check_route(source, target, options)
    refuse_overlap(out, [subject] if isinstance(subject, Path) else [])
    with claim(out) as destination:
        job = Job(target.name, options, destination.scratch, target.static_shapes)
        with job.resources:
            target.check_options(job)

            log.info("Loading %s", _name_of(subject))
            loaded = source.load(subject, job)
            refuse_overlap(out, loaded.files)
            record = _source_record(subject, source, loaded)

            built, logs = None, []
            try:
                log.info("Rewriting")
                original = loaded.model.clone() if options.verify else None
                for step in chain(loaded.passes, target.passes(job)):
                    if change := step.run(loaded.model, job):
                        job.record(step.name, change)

                verifier = Verifier(loaded.probes if options.verify else [], job)
                log.info("Writing the files for %s", target.name)
                built = target.build(loaded.model, job, destination.staging)

                evidence = Evidence(verdict="unchecked", reason=_NOT_ASKED)
                if original:
                    evidence, logs = verifier.judge(built.candidates), list(verifier.logs)
                    if evidence.verdict == "failed":
                        blame(evidence, original, chain(loaded.passes, target.passes(job)), verifier, job)
                    if evidence.verdict == "unchecked" and loaded.unchecked:
                        evidence.reason = loaded.unchecked
            except RunError as error:
                evidence = Evidence(verdict="failed", reason=f"{error.message} {error.hint}".strip())
                logs = [error.log] if error.log else []

            log.info("Publishing")
            manifest = _manifest(evidence, record, target, loaded, built, job)
            if evidence.verdict == "failed":
                return _publish_failure(manifest, logs, destination, out)
        _publish(manifest, destination)
        discard(destination.failed)
        return Exported(**dict(manifest), path=out)


def _name_of(subject: Any) -> str:
    return subject.name if isinstance(subject, Path) else type(subject).__name__


def _source_record(subject: Any, source: Source, loaded: Loaded) -> SourceRecord:
    files = record_files(loaded.files)
    return SourceRecord(kind=source.name, name=_name_of(subject), files=files, **loaded.details)


def _manifest(
    evidence: Evidence, source: SourceRecord, target: Target, loaded: Loaded, built: Built | None, job: Job
) -> Manifest:
    built = built or Built("", loaded.model.interface(), [])
    precision = job.options.precision or target.precisions[0]
    return Manifest(
        **dict(evidence) | {"warnings": job.warnings},
        source=source.model_copy(update={"samples": record_files(job.sample_files)}),
        target=TargetRecord(name=target.name, precision=precision, file=built.main_file or None, **built.details),
        options=job.options.recorded(),
        versions={name: version(name) for name in _LIBRARIES} | loaded.versions | built.versions,
        inputs=built.interface.inputs,
        outputs=built.interface.outputs,
        companions=built.companions,
        advice=built.advice,
        steps=job.steps,
    )


def _publish(manifest: Manifest, destination: Destination) -> None:
    folder = destination.staging
    manifest.files = record_files(sorted(folder.iterdir()))
    (folder / REPORT).write_text(render_report(manifest), encoding="utf-8")
    manifest.files |= record_files([folder / REPORT])
    write_manifest(folder, manifest)
    destination.publish()


def _publish_failure(manifest: Manifest, logs: list[Path], bundle: Destination, out: Path) -> Exported:
    """The report and the logs, but no model: a wrong file that looks right does the most harm."""
    texts = {path.name: plain_log(path) for path in (*bundle.staging.glob("*.log"), *logs)}
    try:
        with claim(bundle.failed) as destination:
            for name, text in texts.items():
                (destination.staging / name).write_text(text, encoding="utf-8")
            _publish(manifest, destination)
    except (OnnxportError, OSError) as error:
        manifest.warnings.append(f"The report could not be written: {error}")
    shown = out.with_name(f"{out.name}.failed") if out.name and not out.is_symlink() else bundle.failed
    return Exported(**dict(manifest), path=shown)
