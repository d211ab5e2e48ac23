"""`inspect`, `check` and `doctor`: what a model is, what a target makes of it, and which routes work."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError
from onnxport.core.findings import Findings
from onnxport.core.job import temporary_job
from onnxport.core.options import Options
from onnxport.formats.bundle import changed_files, is_bundle, read_manifest
from onnxport.routes import find_source, find_target, refuse_options, sources, targets_for
from onnxport.targets import TARGETS


def describe(given: Any) -> dict[str, Any]:
    if isinstance(given, Path) and is_bundle(given):
        manifest = read_manifest(given)
        return {
            "kind": "bundle",
            **manifest.model_dump(mode="json"),
            "changed": changed_files(given, manifest),
        }
    source = find_source(given)
    with temporary_job("", Options()) as job:
        return {
            "kind": source.name,
            **source.inspect(given, job),
            "targets": [each.name for each in targets_for(source)],
        }


def run_check(path: Path, to: str, options: Options) -> Findings:
    target = find_target(to)
    if target.check is None:
        with_check = ", ".join(name for name in TARGETS if find_target(name).check)
        raise OnnxportError(f"There is nothing to check for {target.name}.", f"`check` takes --to {with_check}.")
    refuse_options(options, target.options | ({"shape"} if target.static_shapes else set()), f"to {target.name}")
    if is_bundle(path):
        manifest = read_manifest(path)
        path /= (
            next((name for name in (manifest.target.file, *manifest.files) if str(name).endswith(".onnx")), "") or ""
        )
    with temporary_job(target.name, options, static_shapes=target.static_shapes) as job:
        findings = target.check(path, job)
        findings.warnings += job.warnings
        return findings


def route_states() -> list[dict[str, Any]]:
    for_target = {name: find_target(name).missing() for name in TARGETS}
    states = []
    for source in sources():
        for_source = source.missing()
        for target in (each.name for each in targets_for(source)):
            missing = for_source + for_target[target]
            states.append(
                {
                    "source": source.name,
                    "target": target,
                    "ready": all(each.only_for_checks for each in missing),
                    "missing": [asdict(each) for each in missing],
                }
            )
    return states
