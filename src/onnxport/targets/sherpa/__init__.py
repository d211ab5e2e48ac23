"""sherpa-onnx as a target, for speech recognisers."""

from pathlib import Path

from pydantic import ValidationError

from onnxport.core.errors import OnnxportError
from onnxport.core.manifest import Manifest
from onnxport.core.route import Job, Missing, Target
from onnxport.core.running import Candidate
from onnxport.core.speech import SPEECH, Speech
from onnxport.targets.sherpa.bundle import bundle_candidates, write_bundle
from onnxport.targets.sherpa.durations import PLACE_DURATIONS
from onnxport.targets.sherpa.ladder import ladder
from onnxport.targets.sherpa.limits import CHECK_LIMITS
from onnxport.targets.sherpa.metadata import SET_METADATA
from onnxport.targets.sherpa.recognizer import INSTALL, installed_version


def _reopen(folder: Path, manifest: Manifest, job: Job) -> list[Candidate]:
    try:
        speech = Speech.model_validate(getattr(manifest.target, SPEECH, None))
    except ValidationError:
        raise OnnxportError(
            f"The manifest in {folder} has no valid target.speech.", "Export the model again."
        ) from None
    return bundle_candidates(folder, speech, manifest.target.precision, job)


TARGET = Target(
    name="sherpa-onnx",
    options=frozenset({"meta"}),
    precisions=("fp32", "fp16", "int8"),
    passes=lambda job: [CHECK_LIMITS, PLACE_DURATIONS, SET_METADATA],
    build=write_bundle,
    ladder=ladder,
    calibrates=False,
    reopen=_reopen,
    missing=lambda: [] if installed_version() else [Missing("sherpa-onnx", INSTALL, only_for_checks=True)],
)
