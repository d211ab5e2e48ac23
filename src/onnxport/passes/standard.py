"""The rewriting that every target of standard ONNX starts with."""

from collections.abc import Iterator

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.passes.opset import convert_opset
from onnxport.passes.precision.formats import weight_bytes
from onnxport.passes.simplify import Simplifier, check_skipped

STANDARD_OPTIONS = frozenset({"meta", "name", "opset", "simplify", "skip_pass", "bake_normalization"})
_NOTICEABLE_BYTES = 1 << 16


def check_rewrite_options(job: Job, newest_opset: int | None = None) -> None:
    options = job.options
    check_skipped(options.skip_pass)
    if options.skip_pass and not options.simplify:
        raise OnnxportError("--skip-pass has no effect with --no-simplify.", "Leave out one of them.")
    if options.opset and newest_opset and options.opset > newest_opset:
        raise OnnxportError(f"--opset {options.opset}: {job.target} reads up to {newest_opset}.", "Choose a lower one.")


def standard_passes(job: Job, *, default_opset: int | None = None, newest_opset: int | None = None) -> Iterator[Pass]:
    """Simplify, change the opset, and simplify what that left."""
    simplifier, converted = Simplifier(job), []
    sizes: list[int] = []

    def change_opset(model: Model, job: Job) -> str | None:
        current = max(graph.opset_imports.get("", 0) for graph in model.graphs.values())
        wanted = job.options.opset or default_opset or min(current, newest_opset or current)
        converted.append(convert_opset(model, wanted) if wanted != current else None)
        return converted[-1]

    def watch_size(model: Model, job: Job) -> None:
        sizes.append(sum(weight_bytes(graph).total() for graph in model.graphs.values()))
        if sizes[-1] > max(2 * sizes[0], sizes[0] + _NOTICEABLE_BYTES):
            job.warn(
                f"Simplifying made the weights and constants grow from {sizes[0]:,} to {sizes[-1]:,} bytes. "
                "For a smaller file, give --no-simplify."
            )

    if job.options.simplify:
        yield Pass("measure-size", watch_size)
        yield from simplifier.passes()
        yield Pass("measure-size", watch_size)
    yield Pass("opset", change_opset)
    if job.options.simplify and any(converted):
        yield from simplifier.passes()
