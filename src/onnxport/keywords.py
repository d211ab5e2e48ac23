"""Every option that a user can give, gathered from the declarations of the commands, sources, targets and tasks."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import create_model

from onnxport.errors import OnnxportError
from onnxport.options import EXPORT_ONLY, Options
from onnxport.options.commands import CheckOptions, VerifyOptions
from onnxport.options.dense import AnyTaskOptions, NamedTask
from onnxport.options.general import ExportOptions
from onnxport.options.parts import declared_options
from onnxport.sources import SOURCES
from onnxport.targets import TARGETS
from onnxport.tasks import TASKS, require_task


def all_options() -> type[Options]:
    """One class with every option. It validates what the user gave, and each part then `select`s its own."""
    return _joined((*TARGETS.values(), *TASKS.values(), *SOURCES))


@cache
def _joined(modules: tuple[str, ...]) -> type[Options]:
    fields: dict[str, Any] = {}
    declarations: list[type[Options]] = [ExportOptions, *map(declared_options, modules)]
    for declared in declarations:
        for name in declared.keywords():
            field = declared.model_fields[name]
            annotation = Annotated[(field.annotation, *field.metadata)] if field.metadata else field.annotation
            if fields.setdefault(name, (annotation, field.default))[0] != annotation:
                raise TypeError(f"{declared.__name__} declares {name} in another way than an earlier part.")
    return create_model("AllOptions", __base__=Options, **fields)


def parse_options(given: Mapping[str, Any]) -> Options:
    return all_options().parse(given)


def verify_keywords() -> set[str]:
    """Those of `verify` with two models: its own, and those with which a source is read."""
    return {*VerifyOptions.keywords(), *_not_only_for_export([*SOURCES, *TASKS.values()])}


def check_keywords(modules: Iterable[str] | None = None) -> set[str]:
    """Those of `check`, for the targets in `modules` or else for any target."""
    of_targets = _not_only_for_export(TARGETS.values() if modules is None else modules)
    return {*CheckOptions.keywords(), *(of_targets - set(ExportOptions.keywords()))}


def _not_only_for_export(modules: Iterable[str]) -> set[str]:
    return {name for module in modules for name in declared_options(module).keywords(without=EXPORT_ONLY)}


def task_keywords(task: str) -> set[str]:
    """The options that this task adds. Without --task, each implies the first task that has it."""
    return set(declared_options(TASKS[task]).keywords()) - set(AnyTaskOptions.keywords())


def source_keywords(declared: type[Options]) -> set[str]:
    """The options that a source takes, whose own class of options is `declared`."""
    keywords = set(declared.keywords())
    if issubclass(declared, AnyTaskOptions):
        for task in TASKS:
            keywords |= task_keywords(task)
    return keywords


def named_task(options: Options) -> NamedTask | None:
    """The task that these options ask for, with its own options."""
    given = options.given()
    name = given.get("task")
    flags = []
    if name:
        require_task(name)
        flags.append(f"--task {name}")
    for task in TASKS:
        for keyword in sorted(task_keywords(task) & given.keys()):
            name = name or task
            if keyword not in task_keywords(name):
                raise OnnxportError(f"{options.flag(keyword)} does not apply to the task {name}.", "Leave it out.")
            if name == task:
                flags.append(options.flag(keyword))
    if name is None:
        return None
    return NamedTask(name, tuple(flags), options.select(declared_options(TASKS[name])))
