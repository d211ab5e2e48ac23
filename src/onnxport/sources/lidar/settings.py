"""A training config as nested sections that remember what was read, so that no setting is passed over in silence."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from onnxport.errors import OnnxportError
from onnxport.formats.python_config import Code, walk

Count = Annotated[int, Field(gt=0, lt=2**31)]
Counts = Annotated[list[Count], Field(min_length=1)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
Triple = tuple[Positive, Positive, Positive]
CHECK_CONFIG = "Give the config that the checkpoint was trained with, with --config."
_REQUIRED = object()


class Unsupported(OnnxportError):
    """A setting that changes inference in a way that onnxport does not follow."""

    def __init__(self, message: str) -> None:
        super().__init__(message, "docs/sources.md lists the LiDAR parts that onnxport builds.")


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True))


class Section:
    """One mapping of a config. `origin` names the config in messages, and `path` is this section's place in it."""

    def __init__(self, values: Mapping[Any, Any], origin: str, path: str = "") -> None:
        self.values, self.origin, self.path = values, origin, path
        self._read: set[Any] = set()
        self._parts: dict[str, Section] = {}
        self._assumed: dict[str, Any] = {}

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def name(self, key: str) -> str:
        return f"{self.path}.{key}" if self.path else key

    def get(self, key: str, kind: Any, default: Any = _REQUIRED) -> Any:
        """Return a setting, validated as the type `kind`. Without a `default`, it must be there."""
        self._read.add(key)
        if key not in self and default is not _REQUIRED:
            return default
        if key not in self:
            alike = [each for each in self.values if each != key and str(each).lower() == key.lower()]
            spelling = f" It has {alike[0]}, and letter case counts." if alike else ""
            raise OnnxportError(f"{self.origin} lacks {self.name(key)}.{spelling}", CHECK_CONFIG)
        try:
            return _adapter(kind).validate_python(self.values[key])
        except ValidationError as error:
            is_code = isinstance(error.errors()[0]["input"], Code)
            cause = "is code, which onnxport does not run" if is_code else f"is not valid ({error.errors()[0]['msg']})"
            raise self.error(key, cause) from None

    def get_or_assume(self, key: str, kind: Any, default: Any) -> Any:
        """Like `get`, but note that the default was taken. It is for anchors and grids.

        No weight's shape confirms such a default, which may not be that of the training code.
        """
        if key not in self:
            self._assumed[key] = default
        return self.get(key, kind, default)

    def assumed(self) -> Iterator[str]:
        """Each setting for which `get_or_assume` took the default, as `name = value`."""
        yield from (f"{self.name(key)} = {value}" for key, value in self._assumed.items())
        for part in self._parts.values():
            yield from part.assumed()

    def part(self, key: str, *, optional: bool = False) -> "Section":
        values = self.get(key, dict, {}) if optional else self.get(key, dict)
        return self._parts.setdefault(key, Section(values, self.origin, self.name(key)))

    def parts(self, key: str) -> list["Section"]:
        names = {f"{key}[{index}]": values for index, values in enumerate(self.get(key, list[dict[Any, Any]]))}
        return [self._parts.setdefault(n, Section(each, self.origin, self.name(n))) for n, each in names.items()]

    def choice(self, key: str, *supported: Any, default: Any = _REQUIRED) -> Any:
        """Return a setting, which must have one of the `supported` values."""
        if (value := self.get(key, Any, default)) not in supported:
            raise self.unsupported(key, f" It supports {', '.join(map(str, supported))}.")
        return value

    def refuse(self, *keys: str) -> None:
        """Raise if one of these switches is on, or one of these parts is there."""
        for key in keys:
            if self.get(key, Any, None):
                raise self.unsupported(key)

    def ignore(self, *keys: str) -> None:
        """Mark settings as read: those that only training uses, or that the weights' shapes hold too."""
        self._read.update(keys)

    def unread(self) -> Iterator[str]:
        """Yield the full name of each setting that is set and was not read."""
        yield from (self.name(str(key)) for key in self.values if key not in self._read and key in self)
        for part in self._parts.values():
            yield from part.unread()

    def error(self, key: str, cause: str) -> OnnxportError:
        return OnnxportError(f"In {self.origin}, {self.name(key)} {cause}.", CHECK_CONFIG)

    def unsupported(self, key: str, more: str = "") -> Unsupported:
        value = self.values.get(key)
        value = value.get("NAME", value.get("type", "set")) if isinstance(value, Mapping) else value
        shown = "code" if any(isinstance(each, Code) for each in walk(value)) else f"{value!s:.80}"
        return Unsupported(f"In {self.origin}, {self.name(key)} is {shown}, which onnxport does not support.{more}")
