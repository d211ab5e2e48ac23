"""`inspect` and `doctor`: what a model is, and which routes work here."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxport.core.options import Options
from onnxport.core.route import Job
from onnxport.formats.bundle import changed_files, is_bundle, read_manifest
from onnxport.routes import TARGETS, find_source, find_target, sources


def describe(subject: Any) -> dict[str, Any]:
    if isinstance(subject, Path) and is_bundle(subject):
        manifest = read_manifest(subject)
        return {
            "kind": "bundle",
            **manifest.model_dump(mode="json"),
            "changed": changed_files(subject, manifest),
        }
    source = find_source(subject)
    with tempfile.TemporaryDirectory(prefix="onnxport-") as scratch:
        job = Job("", Options(), Path(scratch))
        with job.resources:
            return {"kind": source.name, **source.inspect(subject, job), "targets": list(source.routes)}


def route_states() -> list[dict[str, Any]]:
    for_target = {name: find_target(name).missing() for name in TARGETS}
    states = []
    for source in sources():
        for_source = source.missing()
        for target in source.routes:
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
