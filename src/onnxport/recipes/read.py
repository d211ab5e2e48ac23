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
from onnxport.options.general import ExportOptions
from onnxport.options.targets import ChipOptions
from onnxport.program.application import STAGES
from onnxport.routes import find_target
from onnxport.search.options import check_search_options, has_reduced_precision, is_calibrated
from onnxport.tasks import find_task

RECIPE = "onnxport.toml"
_REQUIRED = ("source", "to", "out")
_SHAPE = 'Each export is an [[export]] table, with source = "model.onnx", to = "onnx" and out = "out/model".'
_WHOLE_KEYS = ("out", "samples", "labels", "calibration", "max_drop", "min_accuracy", "verify")
"""The keys of an application that no stage can have for itself."""
_STAGES_SHAPE = (
    "Write an [[application.stage]] with source, to and task for the detector, and one for the model that runs on each "
    "of its regions."
)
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

    @property
    def is_calibrated(self) -> bool:
        return is_calibrated(find_target(self.to), self.options.select(ExportOptions))

    @property
    def has_reduced_precision(self) -> bool:
        return has_reduced_precision(find_target(self.to), self.options.select(ExportOptions))


@dataclass(frozen=True)
class ApplicationExport:
    """One application that a recipe asks for."""

    stages: tuple[Export, ...]
    """Their options lack the samples and the labels."""
    out: Path
    options: Options
    """The samples, the labels, and the limits of the final answer."""

    @property
    def source(self) -> str:
        return " + ".join(str(stage.source) for stage in self.stages)

    @property
    def to(self) -> str:
        return " + ".join(dict.fromkeys(stage.to for stage in self.stages))

    @property
    def chip(self) -> str | None:
        return " + ".join(dict.fromkeys(stage.chip for stage in self.stages if stage.chip)) or None

    @property
    def coarsest(self) -> Export:
        """The stage that has the most use for samples and limits."""
        return max(self.stages, key=lambda stage: (stage.is_calibrated, stage.has_reduced_precision))


def read_recipe(path: Path) -> list[Export | ApplicationExport]:
    """Read a recipe, or the onnxport.toml in a folder, and return its exports and then its applications."""
    path = path / RECIPE if path.is_dir() else path
    recipe = _parse(path)
    with located(str(path)):
        if misplaced := [key for key in recipe if key in _keys()]:
            raise OnnxportError(f"{misplaced[0]} stands outside any table.", "Put it under [defaults] or [[export]].")
        _refuse_unknown(recipe, ["defaults", "export", "application"])
        defaults = recipe.get("defaults", {})
        tables, applications = (_tables(recipe.get(key, [])) for key in ("export", "application"))
        if not isinstance(defaults, dict):
            raise OnnxportError("defaults is not a table.", "Write it once, as [defaults].")
        if tables is None or applications is None or not (tables or applications):
            raise OnnxportError("It lists no exports.", _SHAPE)
    with located(f"{path}, [defaults]"):
        _refuse_unknown(defaults, _keys())
        _options(defaults, path.parent)
    exports: list[Export | ApplicationExport] = []
    for number, table in enumerate(tables, 1):
        with located(f"{path}, export {number}"):
            _refuse_unknown(table, _keys())
            exports += _expand(defaults | table, path.parent, own_chip="chip" in table)
    for number, table in enumerate(applications, 1):
        with located(f"{path}, application {number}"):
            exports.append(_application(defaults, table, path.parent))
    with located(str(path)):
        if "chip" in defaults and not any(export.chip for export in exports):
            raise OnnxportError("No target takes the chip under [defaults].", "Leave it out.")
        _refuse_shared_folders(exports)
    return exports


def _tables(value: Any) -> list[Table] | None:
    """Return one table or several as a list, and None for any other value."""
    tables = [value] if isinstance(value, dict) else value
    return tables if isinstance(tables, list) and all(isinstance(table, dict) for table in tables) else None


def _application(defaults: Table, table: Table, base: Path) -> ApplicationExport:
    _refuse_unknown(table, [*_keys(), "stage"])
    tables = _tables(table.get("stage", []))
    if tables is None or len(tables) != len(STAGES):
        raise OnnxportError(f"An application has two stages, and this one has {len(tables or [])}.", _STAGES_SHAPE)
    shared = {key: value for key, value in (defaults | table).items() if key != "stage"}
    if "out" not in shared:
        raise OnnxportError("out is missing.", 'Name the folder of the bundle, as out = "out/door".')
    of_the_whole = {key: value for key, value in shared.items() if key in (*_WHOLE_KEYS, "min_agreement")}
    inherited = {key: value for key, value in shared.items() if key in ("out", "verify") or key not in of_the_whole}
    stages = []
    for number, own in enumerate(tables, 1):
        with located(f"stage {number}"):
            stages.append(_stage(inherited, own, base))
    application = ApplicationExport(tuple(stages), stages[0].out, _options(of_the_whole, base))
    if "chip" in table and not application.chip:
        raise OnnxportError(f"chip does not apply to {application.to}.", "Leave it out.")
    stage = application.coarsest
    together = parse_options(stage.options.given() | application.options.given()).select(ExportOptions)
    check_search_options(find_target(stage.to), together)
    if together.samples and not together.verify and (together.calibration or not stage.is_calibrated):
        raise OnnxportError("samples has no effect with verify = false.", "Leave out one of them.")
    return application


def _stage(inherited: Table, own: Table, base: Path) -> Export:
    _refuse_unknown(own, _keys())
    if misplaced := [key for key in own if key in _WHOLE_KEYS]:
        raise OnnxportError(f"{misplaced[0]} holds for the whole application.", "Put it under [[application]].")
    if own.keys() & {"precision", "recipe"}:  # Each of the two takes the place of the other.
        inherited = {key: value for key, value in inherited.items() if key not in ("precision", "recipe")}
    table = inherited | own
    if missing := [key for key in _REQUIRED if key not in table]:
        raise OnnxportError(f"{missing[0]} is missing.", _STAGES_SHAPE)
    if several := [key for key in ("to", "chip") if isinstance(table.get(key), list)]:
        raise OnnxportError(f"{several[0]} is a list.", "Name one, and write an [[application]] for each other.")
    (stage,) = _expand(table, base, own_chip="chip" in own)
    if task := stage.options.given().get("task"):
        (stage,) = _expand({**find_task(task).stage_defaults, **table}, base, own_chip="chip" in own)
    return stage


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
def located(place: str) -> Iterator[None]:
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
    synonyms |= {"stages": "stage", "applications": "application"}
    for key in table:
        if key in known:
            continue
        if key == "stage":
            raise OnnxportError("There is a stage outside an application.", _STAGES_SHAPE)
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


def _refuse_shared_folders(exports: list[Export | ApplicationExport]) -> None:
    for first, second in combinations(exports, 2):
        one, other = (Path(os.path.realpath(export.out)) for export in (first, second))
        if one.is_relative_to(other) or other.is_relative_to(one):
            where = f"both go to {first.out}" if one == other else f"lie inside one another: {first.out}, {second.out}"
            raise OnnxportError(f"Two bundles {where}.", "Give each export an out of its own.")
