"""How an option is declared, so that one declaration serves the command line and Python."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar, cast, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError

from onnxport.errors import OnnxportError, nearest

AnyOptions = TypeVar("AnyOptions", bound="Options")


@dataclass(frozen=True)
class Section:
    """A heading in `--help` and on the page of options. Those with a lower `order` come first."""

    title: str
    order: int = 100

    def flag(self, help: str, metavar: str | None = None, aliases: tuple[str, ...] = ()) -> "Flag":
        return Flag(self, help, metavar, aliases)


@dataclass(frozen=True)
class Flag:
    """Marks a field as a command-line flag. A field without one is for Python callers only."""

    section: Section
    help: str
    metavar: str | None = None
    aliases: tuple[str, ...] = ()


class Mark(Enum):
    EXPORT_ONLY = auto()
    """Otherwise `verify` also takes the option of a source or a task, and `check` that of a target."""
    NOT_A_KEYWORD = auto()
    """onnxport fills in this field itself."""


EXPORT_ONLY, NOT_A_KEYWORD = Mark.EXPORT_ONLY, Mark.NOT_A_KEYWORD


def as_list(value: Any) -> Any:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def as_numbers(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.strip("[]() ").split(",")]
    value = value.tolist() if hasattr(value, "tolist") else value
    return [value] if isinstance(value, int | float) else value


def as_pairs(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: str(text) for key, text in value.items()}
    pairs = {}
    for entry in as_list(value):
        key, equals, text = str(entry).partition("=")
        if not key or not equals:
            raise ValueError(f"{entry!r} is not KEY=VALUE")
        pairs[key] = text
    return pairs


def as_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


# A manifest holds file names, never the paths of the machine that wrote it.
File = Annotated[Path, PlainSerializer(lambda path: Path(os.path.abspath(path)).name, when_used="json")]
Files = Annotated[list[File], BeforeValidator(as_list)]
Names = Annotated[list[str], BeforeValidator(as_list)]
Numbers = Annotated[list[float], BeforeValidator(as_numbers)]
Pairs = Annotated[dict[str, str], BeforeValidator(as_pairs)]
AnyCase = BeforeValidator(as_lower_case)


class Options(BaseModel):
    """The options that one part takes. A field's name is the keyword, and with dashes it is the flag."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def keywords(cls, *, without: Mark | None = None) -> list[str]:
        """The names of the options that a user can give, except for those with the mark `without`."""
        fields = cls.model_fields.items()
        return [name for name, field in fields if NOT_A_KEYWORD not in field.metadata and without not in field.metadata]

    @classmethod
    def flag(cls, name: str) -> str:
        """The option as it is typed on the command line."""
        prefix = "--no-" if cls.model_fields[name].default is True else "--"
        return prefix + name.replace("_", "-")

    @classmethod
    def declared_flag(cls, name: str) -> Flag | None:
        return next((mark for mark in cls.model_fields[name].metadata if isinstance(mark, Flag)), None)

    @classmethod
    def is_file(cls, name: str) -> bool:
        """Whether the option names files. A manifest holds only their names, so it cannot be taken over from one."""
        return _mentions_path(cls.model_fields[name].annotation)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Validate what the user gave. `None` means "not given"."""
        if unknown := sorted(given.keys() - cls.model_fields.keys()):
            likely = " or ".join(nearest(unknown[0], cls.model_fields, 2))
            hint = f"Did you mean {likely}?" if likely else "`onnxport export --help` lists the options."
            raise OnnxportError(f"There is no option {unknown[0]!r}.", hint)
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            cause = problem["msg"].removeprefix("Value error, ")
            flag = cls.declared_flag(name)
            raise OnnxportError(f"{cls.flag(name)} {given.get(name)}: {cause}.", flag.help if flag else "") from None

    def given(self) -> dict[str, Any]:
        """The options whose value is not the default, in the order of their names."""
        found = {}
        for name in sorted(self.model_fields_set):
            value, default = getattr(self, name), type(self).model_fields[name].default
            # A tensor cannot be compared with None.
            if value is not None and (default is None or value != default):
                found[name] = value
        return found

    def select(self, kind: type[AnyOptions], **changes: Any) -> AnyOptions:
        """The options that `kind` declares, with their values from these. `changes` are taken as they are."""
        own = {name: value for name, value in self.given().items() if name in kind.model_fields}
        return cast(AnyOptions, kind.model_construct(**(own | changes)))

    def refuse_others(self, allowed: Collection[str], where: str) -> None:
        """Raise if an option was given that is not `allowed`. `where` completes "It does not apply ..."."""
        misplaced = [name for name in self.given() if name not in allowed]
        if misplaced:
            raise OnnxportError(f"{self.flag(misplaced[0])} does not apply {where}.", "Leave it out.")

    def recorded(self) -> dict[str, Any]:
        """The given flags as JSON. Python objects, such as example tensors, have no place in a manifest."""
        return self.model_dump(mode="json", include={name for name in self.given() if self.declared_flag(name)})


def _mentions_path(annotation: Any) -> bool:
    return annotation is Path or any(map(_mentions_path, get_args(annotation)))
