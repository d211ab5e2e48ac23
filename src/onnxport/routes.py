"""The lists of sources and targets. Each is imported when it is first needed."""

import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxport.core.errors import OnnxportError, nearest
from onnxport.core.options import Options
from onnxport.core.route import Source, Target
from onnxport.formats.bundle import is_bundle
from onnxport.formats.files import require_content

SOURCES = ("lidar", "onnx", "nemo", "mmseg", "spconv", "pytorch")
"""Folders under sources/, in the order in which they are asked whether they recognise something."""
TARGETS = {"onnx": "onnx", "rknn": "rknn", "kneron": "kneron", "libspconv": "libspconv", "sherpa-onnx": "sherpa"}
"""What --to takes, and the folder under targets/."""

_ON_EVERY_ROUTE = frozenset(
    {"samples", "tolerance", "verify", "precision", "save_samples", "min_agreement", "measure", "time_limit", "recipe"}
)


def sources() -> Iterator[Source]:
    for folder in SOURCES:
        yield import_module(f"onnxport.sources.{folder}").SOURCE


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise OnnxportError(
            f"There is no target {name!r}.",
            f"Did you mean {nearest(name, TARGETS, 1)[0]}? The targets are: {', '.join(TARGETS)}",
        )
    target: Target = import_module(f"onnxport.targets.{TARGETS[name.lower()]}").TARGET
    return target


def as_subject(given: Any) -> Any:
    return Path(given) if isinstance(given, str | os.PathLike) else given


def find_source(subject: Any) -> Source:
    """The kind of a model is told from its content, never from its name."""
    for source in sources():
        if source.recognises(subject):
            return source
    kinds = f"onnxport reads these kinds of model: {', '.join(source.name for source in sources())}."
    if not isinstance(subject, Path):
        raise OnnxportError(f"A {type(subject).__name__} is not a model that onnxport knows.", kinds)
    if is_bundle(subject):
        raise OnnxportError(f"{subject} is a bundle, not a source.", "Name the model file itself.")
    require_content(subject)
    raise OnnxportError(f"{subject} is not a model that onnxport knows.", kinds)


def check_route(source: Source, target: Target, options: Options) -> None:
    if target.name not in source.routes:
        raise OnnxportError(
            f"There is no route from {source.name} to {target.name}.",
            f"This source can be exported to: {', '.join(source.routes)}",
        )
    refuse_options(options, source.routes[target.name] | target.options, f"from {source.name} to {target.name}")
    precisions = [*target.precisions, *["auto"] * bool(target.ladder)]
    if options.precision not in (None, *precisions):
        raise OnnxportError(
            f"--precision {options.precision} is not available for {target.name}.",
            f"It takes: {', '.join(precisions)}",
        )
    for name in sorted(options.given() & {"samples", "tolerance", "save_samples"}) if not options.verify else ():
        calibrates = name == "samples" and target.calibrates and (options.precision or options.recipe)
        if not calibrates and name not in source.routes[target.name] | target.options:
            raise OnnxportError(f"{options.flag(name)} has no effect with --no-verify.", "Leave out one of them.")


def refuse_options(options: Options, honoured: frozenset[str], where: str) -> None:
    for name in sorted(options.given() - honoured - _ON_EVERY_ROUTE):
        raise OnnxportError(f"{options.flag(name)} does not apply {where}.", "Leave it out.")


def name_of(subject: Any) -> str:
    return subject.name if isinstance(subject, Path) else type(subject).__name__
