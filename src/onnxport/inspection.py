"""`inspect`, `check` and `doctor`: what a model is, what a target makes of it, and which routes work."""

import re
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxport.core.job import Constraints, temporary_job
from onnxport.core.records import ChipResult, Findings
from onnxport.core.target import CheckingTarget
from onnxport.data.clouds import NAMED_CLOUD_READERS, missing_cloud_library
from onnxport.data.text import missing_text_library
from onnxport.data.video import missing_video_library
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import changed_files, is_bundle, read_manifest
from onnxport.formats.hub import is_hub_name
from onnxport.keywords import check_keywords
from onnxport.options import Options
from onnxport.options.commands import CheckOptions
from onnxport.options.dense import ShapeOptions
from onnxport.options.targets import ChipOptions
from onnxport.program.application import FINDER
from onnxport.routes import all_targets, find_source, find_target, sources, targets_for
from onnxport.targets import TARGETS


def describe(given: Any, typed: str | None = None) -> dict[str, Any]:
    """Return what `inspect` says of a model or a bundle.

    `typed` is the user's own name for a file or a hub model. With it, the result has the command that exports it.
    """
    if isinstance(given, Path) and is_bundle(given):
        manifest = read_manifest(given)
        return {
            "kind": "bundle",
            **manifest.model_dump(mode="json"),
            "changed": changed_files(given, manifest),
        }
    source = find_source(given)
    with temporary_job() as job:
        targets = targets_for(source)
        description = {"kind": source.name, **source.inspect(given, job), "targets": [each.name for each in targets]}
        if typed and "cannot_be_exported" not in description:
            named = Path(typed.partition("@")[0])
            stem = re.sub(r"[^\w.-]+", "-", named.name if is_hub_name(typed) else named.stem).strip(".-") or "model"
            first, *options = (typed if each == given else str(each) for each in source.export_arguments(given, job))
            needs_no_chip = next(each.name for each in targets if not each.options.chips)
            words = [first, "--to", needs_no_chip, *options, "-o", f"out/{stem}"]
            description["command"] = f"onnxport export {shlex.join(words)}"
        return description


def run_check(path: Path, to: str, options: Options) -> Findings:
    """Check an ONNX file, or the one in a bundle, against the target `to`, for each chip that the options name."""
    target = find_target(to)
    if not isinstance(target, CheckingTarget):
        with_check = ", ".join(each.name for each in all_targets() if isinstance(each, CheckingTarget))
        raise OnnxportError(f"There is nothing to check for {target.name}.", f"`check` takes --to {with_check}.")
    allowed = check_keywords([TARGETS[target.name]])
    options.refuse_others(allowed if target.static_shapes else allowed - {"shape"}, f"to {target.name}")
    precision = options.select(CheckOptions).precision
    if precision not in (None, *target.precisions):
        raise OnnxportError(
            f"--precision {precision} does not apply to a check for {target.name}.",
            f"Choose one of: {', '.join(target.precisions)}",
        )
    if is_bundle(path):
        manifest = read_manifest(path)
        if manifest.application:
            raise OnnxportError(f"{path} is an application.", f"Name one stage, such as {path / FINDER}.")
        graphs = [name for name in (str(manifest.target.file), *manifest.files) if name.endswith(".onnx")]
        if not graphs:
            raise OnnxportError(f"{path} holds no ONNX file to check.", "Name the model that it was made from.")
        path /= graphs[0]
    chips = list(dict.fromkeys(re.findall(r"[^\s,;]+", options.select(ChipOptions).chip or ""))) or [None]
    results = {str(chip): _check_one(path, target, options.model_copy(update={"chip": chip})) for chip in chips}
    return _compared(results) if len(chips) > 1 else results[str(chips[0])]


def _check_one(path: Path, target: CheckingTarget[Any], options: Options) -> Findings:
    with temporary_job(constraints=Constraints(target.name, static_shapes=target.static_shapes)) as job:
        findings = target.check(path, options.select(target.options), options.select(ShapeOptions), job)
        findings.warnings += [*job.warnings, *job.doubts]
        return findings


def _compared(results: dict[str, Findings]) -> Findings:
    """Merge the findings of several chips, which are given by chip."""

    def sentences(text: str) -> list[str]:
        return re.split(r"(?<=\.) ", text)

    # What is said of every chip is said once, at the end.
    said = [sentence for result in results.values() for sentence in sentences(result.basis)]
    return Findings(
        target=next(iter(results.values())).target,
        basis=" ".join(sorted(dict.fromkeys(said), key=said.count)),
        findings=[each.model_copy(update={"chip": chip}) for chip in results for each in results[chip].findings],
        warnings=list(dict.fromkeys(warning for result in results.values() for warning in result.warnings)),
        chips=[row for chip, result in results.items() for row in result.chips or [ChipResult(chip=chip)]],
    )


def route_states() -> list[dict[str, Any]]:
    """Say for each route whether it works here, and what it lacks."""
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


def input_states() -> list[dict[str, Any]]:
    """Say for each kind of input that needs an extra whether it can be read here, as `route_states` does for routes."""
    inputs = {f"{suffix} clouds": missing_cloud_library(suffix) for suffix in NAMED_CLOUD_READERS}
    inputs["text"] = missing_text_library()
    inputs["video"] = missing_video_library()
    return [
        {"input": name, "ready": not missing, "missing": [asdict(each) for each in missing]}
        for name, missing in inputs.items()
    ]
