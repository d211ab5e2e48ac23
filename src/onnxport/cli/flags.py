"""Command-line flags, made from the declarations in `core.options`."""

import re
import runpy
from collections.abc import Callable, Collection, Iterable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import click

from onnxport.core.options import Options
from onnxport.core.options.declare import Flag, is_file_option
from onnxport.core.options.general import USUAL_PRECISIONS
from onnxport.targets import TARGETS
from onnxport.tasks import TASKS

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


class DeclaredOption(click.Option):
    group: type = object


class GroupedCommand(click.Command):
    """Lists its options under the headings of their groups."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:  # MMSegmentation's users give one --cfg-options several values.
            more = spread[-2:-1] == ["--cfg-options"] and re.match(r"[\w.]+=", argument)
            spread += ["--cfg-options", argument] if more else [argument]
        return super().parse_args(ctx, spread)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[type | None, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                sections.setdefault(getattr(parameter, "group", None), []).append(row)
        for group, rows in sections.items():
            self.format_group(group, rows, formatter)

    def format_group(self, group: type | None, rows: list[tuple[str, str]], formatter: click.HelpFormatter) -> None:
        with formatter.section(str(group.__doc__) if group else "Options"):
            formatter.write_dl(rows)


def target_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option("--to", required=True, metavar="TARGET", help=help, shell_complete=one_of(lambda ctx: TARGETS))


def with_options(only: Collection[str] | None = None) -> Callable[[click.Command], click.Command]:
    def add(command: click.Command) -> click.Command:
        command.params += [option for option in _declared() if only is None or option.name in only]
        return command

    return add


def given(values: dict[str, Any]) -> dict[str, Any]:
    """The declared options that were on the command line, as text for `Options` to parse."""
    source = click.get_current_context().get_parameter_source
    typed = {name: value for name, value in values.items() if source(name) == click.core.ParameterSource.COMMANDLINE}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in typed.items()}


def _declared() -> Iterator[DeclaredOption]:
    for group in Options.__bases__:
        for name, field in group.model_fields.items():  # type: ignore[attr-defined]
            flag = next((mark for mark in field.metadata if isinstance(mark, Flag)), None)
            if flag is None:
                continue
            spelling = "--" + name.replace("_", "-")
            settings: dict[str, Any] = {"help": flag.help, "metavar": flag.metavar}
            if field.annotation is bool:
                spelling += f"/{Options.flag(name)}" if field.default else ""
                settings |= {"is_flag": True, "default": field.default}
            else:
                settings["multiple"] = get_origin(field.annotation) in (list, dict)
                settings["type"] = click.Path(readable=False) if is_file_option(Options, name) else str
                settings["shell_complete"] = _completer(name, _words(field.annotation))
            option = DeclaredOption([spelling, *flag.aliases, name], **settings)
            option.group = group
            yield option


def one_of(choices: Callable[[click.Context], Iterable[str]]) -> Completer:
    return lambda ctx, parameter, typed: [word for word in choices(ctx) if word.startswith(typed.lower())]


def _completer(name: str, words: list[str]) -> Completer | None:
    if name == "chip":
        return one_of(lambda ctx: _listed(ctx, "CHIPS"))
    if name == "precision":
        return one_of(lambda ctx: dict.fromkeys([*USUAL_PRECISIONS, *_listed(ctx, "PRECISIONS"), "auto"]))
    if name == "task":
        return one_of(lambda ctx: TASKS)
    return one_of(lambda ctx: words) if words else None


def _words(annotation: Any) -> list[str]:
    parts = get_args(annotation)
    return list(parts) if get_origin(annotation) is Literal else [word for part in parts for word in _words(part)]


def _listed(ctx: click.Context, what: str) -> Iterator[str]:
    """From the chosen target's chips.py. That is run as a file, since importing its package would load onnx."""
    for name, module in TARGETS.items():
        spec = find_spec(module) if (ctx.params.get("to") or name).lower() == name else None
        for folder in (spec and spec.submodule_search_locations) or ():
            if (path := Path(folder, "chips.py")).is_file():
                yield from runpy.run_path(str(path)).get(what, ())
