"""The rewriting that every target of standard ONNX starts with, and the metadata that it ends with."""

from collections.abc import Iterator, Mapping, Sequence

from onnxport.core.job import Job, Pass
from onnxport.core.model import Model
from onnxport.errors import OnnxportError
from onnxport.options.targets import OpsetOptions, RewriteOptions
from onnxport.passes.opset import convert_opset
from onnxport.passes.precision.formats import weight_bytes
from onnxport.passes.simplify import Simplifier, check_skipped

_NOTICEABLE_BYTES = 1 << 16


def check_rewrite_options(
    options: RewriteOptions, target: str, newest_opset: int | None = None, own_passes: Sequence[str] = ()
) -> None:
    """Raise for options that contradict each other, or for an opset that `target` cannot read.

    `own_passes` are the target's rewrites that --skip-pass may name too.
    """
    check_skipped(options.skip_pass, own_passes)
    if set(options.skip_pass).difference(own_passes) and not options.simplify:
        raise OnnxportError("--skip-pass has no effect with --no-simplify.", "Leave out one of them.")
    opset = options.select(OpsetOptions).opset
    if opset and newest_opset and opset > newest_opset:
        raise OnnxportError(f"--opset {opset}: {target} reads up to {newest_opset}.", "Choose a lower one.")


def standard_passes(
    options: RewriteOptions, job: Job, *, default_opset: int | None = None, newest_opset: int | None = None
) -> Iterator[Pass]:
    """Yield the passes that simplify, change the opset, and simplify what that left.

    The opset is that of --opset, or else `default_opset`, or else the model's own but at most `newest_opset`.
    """
    simplifier = Simplifier(job, options.skip_pass)
    converted: list[str | None] = []
    sizes: list[int] = []

    def change_opset(model: Model, job: Job) -> str | None:
        current = max(graph.opset_imports.get("", 0) for graph in model.graphs.values())
        wanted = options.select(OpsetOptions).opset or default_opset or min(current, newest_opset or current)
        converted.append(convert_opset(model, wanted) if wanted != current else None)
        return converted[-1]

    def watch_size(model: Model, job: Job) -> None:
        sizes.append(sum(weight_bytes(graph).total() for graph in model.graphs.values()))
        if sizes[-1] > max(2 * sizes[0], sizes[0] + _NOTICEABLE_BYTES):
            job.warn(
                f"Simplifying made the weights and constants grow from {sizes[0]:,} to {sizes[-1]:,} bytes. "
                "For a smaller file, give --no-simplify."
            )

    if options.simplify:
        yield Pass("measure-size", watch_size)
        yield from simplifier.passes()
        yield Pass("measure-size", watch_size)
    yield Pass("opset", change_opset)
    if options.simplify and any(converted):
        yield from simplifier.passes()


def set_metadata(metadata: Mapping[str, str]) -> Pass:
    """Return the pass for `--meta`, which puts the user's metadata on top of what the source had."""

    def run(model: Model, job: Job) -> str | None:
        model.onnx.metadata_props.update(metadata)
        return f"set {', '.join(metadata)}" if metadata else None

    return Pass("metadata", run)
