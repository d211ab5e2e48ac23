"""`--meta`: the user's metadata, on top of what the source had."""

from collections.abc import Mapping

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model


def set_metadata(metadata: Mapping[str, str]) -> Pass:
    """Return the pass for `--meta`, which puts the user's metadata on top of what the source had."""

    def run(model: Model, job: Job) -> str | None:
        model.onnx.metadata_props.update(metadata)
        return f"set {', '.join(metadata)}" if metadata else None

    return Pass("metadata", run)
