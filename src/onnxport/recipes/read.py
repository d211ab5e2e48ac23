"""Reading onnxport.toml. Users keep these files, so whatever opens today must always open, and mean the same."""

import os
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any

from onnxport.errors import OnnxportError, did_you_mean
from onnxport.formats.files import read_text, require_content
from onnxport.formats.hub import is_hub_name
from onnxport.keywords import all_options, parse_options
from onnxport.options import Options
from onnxport.options.targets import ChipOptions
from onnxport.routes import find_target

RECIPE = "onnxport.toml"
_REQUIRED = ("source", "to", "out")
_SHAPE = 'Each export is an [[export]] table, with source = "model.onnx", to = "onnx" and out = "out/model".'
Table = dict[str, Any]


@dataclass(frozen=True)
class Export:
    """One bundle that a recipe asks for."""

    source: Path
    to: str
    out: Path
    options: Options

    @property
    def chip(self) -> str | None:
        return self.options.select(ChipOptions).chip


def read_recipe(path: Path) -> list[Export]:
    """Read a recipe, or the onnxport.toml in a folder, and return its exports."""
    path = path / RECIPE if path.is_dir() else path
    recipe = _parse(path)
    with _at(str(path)):
        if misplaced := [key for key in recipe if key in _keys()]:
            raise OnnxportError(f"{misplaced[0]} stands outside any table.", "Put it under [defaults] or [[export]].")
        _refuse_unknown(recipe, ["defaults", "export"])
        defaults, tables = recipe.get("defaults", {}), recipe.get("export")
        if isinstance(tables, dict):
            tables = [tables]
        if not isinstance(defaults, dict):
            raise OnnxportError("defaults is not a table.", "Write it once, as [defaults].")
        if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
            raise OnnxportError("It lists no exports.", _SHAPE)
    with _at(f"{path}, [defaults]"):
        _refuse_unknown(defaults, _keys())
        _options(defaults, path.parent)
    exports: list[Export] = []
    for number, table in enumerate(tables, 1):
        with _at(f"{path}, export {number}"):
            _refuse_unknown(table, _keys())
            exports += _expand(defaults | table, path.parent, own_chip="chip" in table)
    with _at(str(path)):
        if "chip" in defaults and not any(export.chip for export in exports):
            raise OnnxportError("No target takes the chip under [defaults].", "Leave it out.")
        _refuse_shared_folders(exports)
    return exports


def _parse(path: Path) -> Table:
    if not path.exists():
        raise OnnxportError(f"{path} does not exist.", f"Name a recipe, or write one. {_SHAPE}")
    if path.stat().st_size:
        require_content(path, "a recipe")
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = "".join(text.splitlines()[int(place[1]) - 1 :][:1]) if place else ""
        hint = "Write paths with / and not \\." if "\\" in line else 'Write each as key = "text", with straight quotes.'
        if line:
            hint = f"The line is {line[:200]!r}. {hint}"
        raise OnnxportError(f"{path} is not valid TOML: {error}.", hint) from None


@contextmanager
def _at(place: str) -> Iterator[None]:
    """Put `place` before the message of any error inside."""
    try:
        yield
    except OnnxportError as error:
        raise OnnxportError(f"{place}: {error.message}", error.hint) from None


def _keys() -> list[str]:
    """Return the keys of an export: the required ones, and the options with a flag. The others take Python objects."""
    options = all_options()
    return [*_REQUIRED, *(name for name in options.keywords() if options.declared_flag(name))]


def _refuse_unknown(table: Table, known: list[str]) -> None:
    synonyms = {"target": "to", "targets": "to", "model": "source", "out_dir": "out", "output_dir": "out"}
    for key in table:
        if key in known:
            continue
        spelling = key.lower().replace("-", "_").strip("_")
        meant = synonyms[spelling] if synonyms.get(spelling) in known else spelling
        hint = did_you_mean(meant, known) or f"The keys here are: {', '.join(known)}"
        raise OnnxportError(f"There is no key {key!r}.", hint)


def _expand(table: Table, base: Path, *, own_chip: bool) -> Iterator[Export]:
    """Yield an export for each target, or for each chip of the target that takes one.

    `base` is the recipe's folder. `own_chip` says that the table names the chip itself, and not through [defaults].
    """
    if missing := [key for key in _REQUIRED if key not in table]:
        raise OnnxportError(f"{missing[0]} is missing.", _SHAPE)
    targets = [find_target(name) for name in _texts(table, "to")]
    chips: list[str | None] = [*_texts(table, "chip")] if "chip" in table else [None]
    takers = [target.name for target in targets if target.options.chips]
    if len(set(takers)) > 1:
        raise OnnxportError(
            f"{' and '.join(takers)} have chips of their own.", "Give each an [[export]], and share keys in [defaults]."
        )
    if own_chip and not takers:
        raise OnnxportError(f"chip does not apply to {targets[0].name}.", "Leave it out.")
    source = Path(table["source"]) if is_hub_name(table["source"]) else _path(table["source"], "source", base)
    out = _path(table["out"], "out", base)
    for target in targets:
        for chip in chips if target.name in takers else [None]:
            options = _options(table, base, chip)
            several = isinstance(table["to"], list) or (chip and isinstance(table["chip"], list))
            name = "-".join(filter(None, (target.name, options.select(ChipOptions).chip))) if several else ""
            if Path(name).name != name:
                raise OnnxportError(f"{chip!r} is not the name of a chip.", 'Write it as chip = "rk3588".')
            yield Export(source, target.name, out / name, options)


def _texts(table: Table, key: str) -> list[str]:
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not values or not all(isinstance(value, str) and value for value in values):
        raise OnnxportError(f"{key} is {table[key]!r}.", "Give a name in quotes, or a list of names.")
    return values


def _options(table: Table, base: Path, chip: str | None = None) -> Options:
    given = {key: value for key, value in table.items() if key not in _REQUIRED} | {"chip": chip}
    for key, value in given.items():
        if all_options().is_file(key):
            given[key] = [_path(v, key, base) for v in value] if isinstance(value, list) else _path(value, key, base)
        try:
            parse_options({key: given[key]})
        except OnnxportError as error:
            cause = error.message.removeprefix(f"{all_options().flag(key)} {given[key]}")
            raise OnnxportError(f"{key} = {value!r}{cause}", error.hint) from None
    return parse_options(given)


def _path(value: Any, key: str, base: Path) -> Path:
    if not isinstance(value, str) or not value or any(ord(character) < 32 for character in value):
        raise OnnxportError(f"{key} is {value!r}, which is not a path.", "Write it in quotes, with / and not \\.")
    return base / os.path.expanduser(value.replace("\\", "/"))


def _refuse_shared_folders(exports: list[Export]) -> None:
    for first, second in combinations(exports, 2):
        one, other = (Path(os.path.realpath(export.out)) for export in (first, second))
        if one.is_relative_to(other) or other.is_relative_to(one):
            where = f"both go to {first.out}" if one == other else f"lie inside one another: {first.out}, {second.out}"
            raise OnnxportError(f"Two bundles {where}.", "Give each export an out of its own.")
