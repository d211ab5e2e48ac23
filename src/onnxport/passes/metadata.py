"""`--meta`: the user's metadata, on top of what the source had."""

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model


def _set_metadata(model: Model, job: Job) -> str | None:
    model.onnx.metadata_props.update(job.options.meta)
    return f"set {', '.join(job.options.meta)}" if job.options.meta else None


SET_METADATA = Pass("metadata", _set_metadata)
