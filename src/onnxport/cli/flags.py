"""Command-line flags, made from the declarations of the options."""

import re
from collections.abc import Callable, Collection, Iterable
from functools import cache
from typing import Any, Literal, get_args, get_origin

import click

from onnxport.keywords import all_options
from onnxport.options import Flag, Options, Section
from onnxport.options.general import AUTO
from onnxport.options.parts import declared_options
from onnxport.options.targets import TargetOptions
from onnxport.targets import TARGETS
from onnxport.tasks import TASKS

Completer = Callable[[click.Context, click.Parameter, str], list[str]]


class DeclaredOption(click.Option):
    section: Section


class CommandWithOptions(click.Command):
    """A command that takes declared options, and lists them under the headings of their sections."""

    def __init__(self, *arguments: Any, keywords: Callable[[], Collection[str]], **settings: Any) -> None:
        """`keywords` gives the names of its options. It is called only when this command is used."""
        super().__init__(*arguments, **settings)
        self._keywords = keywords

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        keywords = self._keywords()
        declared = [option for option in declared_flags(all_options()) if option.name in keywords]
        return [*super().get_params(ctx), *declared]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        spread: list[str] = []
        for argument in args:  # MMSegmentation's users give one --cfg-options several values.
            is_further_value = spread[-2:-1] == ["--cfg-options"] and re.match(r"[\w.]+=", argument)
            spread += ["--cfg-options", argument] if is_further_value else [argument]
        return super().parse_args(ctx, spread)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[Section | None, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if isinstance(parameter, click.Option) and (row := parameter.get_help_record(ctx)):
                section = parameter.section if isinstance(parameter, DeclaredOption) else None
                sections.setdefault(section, []).append(row)
        for section, rows in sections.items():
            self.format_section(section, rows, formatter)

    def format_section(
        self, section: Section | None, rows: list[tuple[str, str]], formatter: click.HelpFormatter
    ) -> None:
        with formatter.section(section.title if section else "Options"):
            formatter.write_dl(rows)


def target_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option("--to", required=True, metavar="TARGET", help=help, shell_complete=one_of(lambda ctx: TARGETS))


def given(values: dict[str, Any]) -> dict[str, Any]:
    """Return the declared options that were on the command line, as text for `Options` to parse."""
    source = click.get_current_context().get_parameter_source
    typed = {name: value for name, value in values.items() if source(name) == click.core.ParameterSource.COMMANDLINE}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in typed.items()}


@cache
def declared_flags(options: type[Options]) -> list[DeclaredOption]:
    """Return a click option for each of the options that has a flag, in the order of their sections."""
    flags = {name: flag for name in options.keywords() if (flag := options.declared_flag(name))}
    return [_click_option(options, name, flags[name]) for name in sorted(flags, key=lambda n: flags[n].section.order)]


def _click_option(options: type[Options], name: str, flag: Flag) -> DeclaredOption:
    field = options.model_fields[name]
    spelling = "--" + name.replace("_", "-")
    settings: dict[str, Any] = {"help": flag.help.replace("{tasks}", ", ".join(TASKS)), "metavar": flag.metavar}
    if field.annotation is bool:
        if field.default:
            spelling += f"/{options.flag(name)}"
        settings |= {"is_flag": True, "default": field.default}
    else:
        settings["multiple"] = get_origin(field.annotation) in (list, dict)
        settings["type"] = click.Path(readable=False) if options.is_file(name) else str
        settings["shell_complete"] = _completer(name, _literals(field.annotation))
    option = DeclaredOption([spelling, *flag.aliases, name], **settings)
    option.section = flag.section
    return option


def one_of(choices: Callable[[click.Context], Iterable[str]]) -> Completer:
    """Return a shell completion from the words that `choices` gives."""
    return lambda ctx, parameter, typed: [str(word) for word in choices(ctx) if word.startswith(typed.lower())]


def _completer(name: str, literals: list[str]) -> Completer | None:
    if name == "chip":
        return one_of(lambda ctx: [chip for target in _chosen_targets(ctx) for chip in target.chips])
    if name == "precision":
        return one_of(_precisions)
    if name == "task":
        return one_of(lambda ctx: TASKS)
    return one_of(lambda ctx: literals) if literals else None


def _literals(annotation: Any) -> list[str]:
    parts = get_args(annotation)
    return list(parts) if get_origin(annotation) is Literal else [word for part in parts for word in _literals(part)]


def _precisions(ctx: click.Context) -> list[str]:
    precisions = [precision for target in _chosen_targets(ctx) for precision in target.precisions]
    return [*dict.fromkeys(precisions), AUTO]


def _chosen_targets(ctx: click.Context) -> list[type[TargetOptions]]:
    """Return the options of the target that --to names, or of all targets before that is typed."""
    chosen = (ctx.params.get("to") or "").lower()
    declared = [declared_options(module) for name, module in TARGETS.items() if chosen in ("", name)]
    return [each for each in declared if issubclass(each, TargetOptions)]
