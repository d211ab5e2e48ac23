"""How an option is declared, so that one declaration serves the command line and Python."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, PlainSerializer, ValidationError

from onnxport.errors import OnnxportError, nearest


@dataclass(frozen=True)
class Flag:
    """Marks a field as a command-line flag. A field without one is for Python callers only."""

    help: str
    metavar: str | None = None
    aliases: tuple[str, ...] = ()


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


class OptionGroup(BaseModel):
    """Options that belong together. The docstring of a subclass is its heading in `--help`."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def flag(cls, name: str) -> str:
        negated = cls.model_fields[name].default is True
        return ("--no-" if negated else "--") + name.replace("_", "-")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Validate what the user gave. `None` means "not given"."""
        for name in given.keys() - cls.model_fields.keys():
            likely = " or ".join(nearest(name, cls.model_fields, 2))
            hint = f"Did you mean {likely}?" if likely else "`onnxport export --help` lists the options."
            raise OnnxportError(f"There is no option {name!r}.", hint)
        try:
            return cls.model_validate({name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            cause = problem["msg"].removeprefix("Value error, ")
            usage = [mark.help for mark in cls.model_fields[name].metadata if isinstance(mark, Flag)]
            raise OnnxportError(f"{cls.flag(name)} {given.get(name)}: {cause}.", *usage) from None

    def given(self) -> set[str]:
        """The options whose value is not the default."""
        fields = type(self).model_fields
        values = {name: getattr(self, name) for name in self.model_fields_set}
        return {
            name
            for name, value in values.items()
            if (value is not None if fields[name].default is None else value != fields[name].default)
        }

    def recorded(self) -> dict[str, Any]:
        """The given flags as JSON. Python objects, such as example tensors, have no place in a manifest."""
        fields = type(self).model_fields
        flags = {name for name in self.given() if any(isinstance(m, Flag) for m in fields[name].metadata)}
        return self.model_dump(mode="json", include=flags)


def is_file_option(group: type[OptionGroup], name: str) -> bool:
    """A manifest holds only the file's name, so such an option cannot be taken over from one."""

    def mentions_path(annotation: Any) -> bool:
        return annotation is Path or any(map(mentions_path, get_args(annotation)))

    return mentions_path(group.model_fields[name].annotation)
