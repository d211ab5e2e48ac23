"""Command-line flags, made from the declarations in `core.options`."""

import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, get_origin

import click

from onnxport.core.options import Options
from onnxport.core.options.declare import Flag, is_file_option


class DeclaredOption(click.Option):
    group = ""


class GroupedCommand(click.Command):
    """Lists its options under the headings of their groups."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:  # MMSegmentation's users give one --cfg-options several values.
            more = spread[-2:-1] == ["--cfg-options"] and re.match(r"[\w.]+=", argument)
            spread += ["--cfg-options", argument] if more else [argument]
        return super().parse_args(ctx, spread)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                sections.setdefault(getattr(parameter, "group", "Options"), []).append(row)
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows)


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
            option = DeclaredOption([spelling, *flag.aliases, name], **settings)
            option.group = str(group.__doc__)
            yield option
