"""Finding sources and targets, and the routes between them: a target accepts the kind of model that a source gives."""

import os
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from onnxport.core.options import Options, Precision
from onnxport.core.options.general import USUAL_PRECISIONS
from onnxport.core.source import Source
from onnxport.core.target import Target
from onnxport.errors import OnnxportError, did_you_mean
from onnxport.formats.bundle import is_bundle
from onnxport.formats.files import require_content
from onnxport.formats.hub import hub_folder, is_hub_name, likely_hub_name, resolve
from onnxport.sources import SOURCES
from onnxport.targets import TARGETS
from onnxport.tasks import find_task

_ON_EVERY_ROUTE = frozenset(
    {"task", "samples", "labels", "tolerance", "verify", "precision", "save_samples"}
    | {"min_agreement", "max_drop", "measure", "time_limit", "recipe", "calibration"}
)


def sources() -> Iterator[Source]:
    """Each is imported when it is first needed."""
    for module in SOURCES:
        yield import_module(module).SOURCE


def find_target(name: str) -> Target:
    if name.lower() not in TARGETS:
        raise OnnxportError(
            f"There is no target {name!r}.",
            did_you_mean(name, TARGETS, f"The targets are: {', '.join(TARGETS)}"),
        )
    target: Target = import_module(TARGETS[name.lower()]).TARGET
    return target


def all_targets() -> list[Target]:
    return [find_target(name) for name in TARGETS]


def targets_for(source: Source) -> list[Target]:
    """Those that are made for its kind of model come first."""
    reached = [target for target in all_targets() if source.gives in target.accepts]
    return sorted(reached, key=lambda target: target.accepts.index(source.gives))


def source_options(source: Source, target: Target) -> frozenset[str]:
    """The options that the source honours on the way to the target."""
    return (source.options | {"task"}) - ({"dynamic"} if target.static_shapes else set())


def as_path(given: Any) -> Any:
    """A `Path` for a path or the name of a hub model, and any other object as it is."""
    if is_hub_name(given):
        return resolve(given)
    return Path(given) if isinstance(given, str | os.PathLike) else given


def find_source(given: Any) -> Source:
    """The kind of a model is told from its content, never from its name."""
    for source in sources():
        if source.recognises(given):
            return source
    kinds = f"onnxport reads these kinds of model: {', '.join(source.name for source in sources())}."
    if not isinstance(given, Path):
        raise OnnxportError(f"A {type(given).__name__} is not a model that onnxport knows.", kinds)
    if is_bundle(given):
        raise OnnxportError(f"{given} is a bundle, not a source.", "Name the model file itself.")
    if not given.exists() and (name := likely_hub_name(given)):
        raise OnnxportError(f"{given} does not exist.", f"Check the path. For a Hugging Face model, write: {name}")
    require_content(given)
    raise OnnxportError(f"{given} is not a model that onnxport knows.", kinds)


def check_route(source: Source, target: Target, options: Options) -> None:
    if source.gives not in target.accepts:
        raise OnnxportError(
            f"There is no route from {source.name} to {target.name}.",
            f"This source can be exported to: {', '.join(each.name for each in targets_for(source))}",
        )
    honoured = source_options(source, target) | target.options
    refuse_options(options, honoured, f"from {source.name} to {target.name}")
    if options.task:
        find_task(options.task)
    precisions = [*target.precisions, *["auto"] * bool(target.quantization)]
    if options.precision not in (None, *precisions):
        raise OnnxportError(
            f"--precision {options.precision} is not available for {target.name}.",
            f"It takes: {', '.join(precisions)}",
        )
    for name in sorted(options.given() & {"samples", "tolerance", "save_samples"}) if not options.verify else ():
        calibrates = name == "samples" and target.calibrates and (options.precision or options.recipe)
        if (options.calibration or not calibrates) and name not in honoured:
            raise OnnxportError(f"{options.flag(name)} has no effect with --no-verify.", "Leave out one of them.")


def require_known_precision(precision: Precision | None) -> None:
    """Where no one target decides. A misspelt name would count as a quantised format, and get its wider limits."""
    if precision in (None, "auto", *USUAL_PRECISIONS):
        return
    known = dict.fromkeys([*USUAL_PRECISIONS, *(each for target in all_targets() for each in target.precisions)])
    if precision not in known:
        raise OnnxportError(f"There is no number format {precision!r}.", f"The formats are: {', '.join(known)}")


def refuse_options(options: Options, honoured: frozenset[str], where: str) -> None:
    for name in sorted(options.given() - honoured - _ON_EVERY_ROUTE):
        raise OnnxportError(f"{options.flag(name)} does not apply {where}.", "Leave it out.")


def name_of(given: Any) -> str:
    if (folder := hub_folder(given)) and folder.repository:
        return folder.name
    return given.name if isinstance(given, Path) else type(given).__name__
