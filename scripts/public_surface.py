"""Writes tests/public/surface.json, which pins what programs may rely on. Run it after a deliberate addition."""

import inspect
import json
from pathlib import Path

import onnxport
from onnxport.cli import onnxport as command_line
from onnxport.core.findings import Findings
from onnxport.core.manifest import EXIT_CODES, Manifest
from onnxport.core.options import Options

PINNED = Path(__file__).parent.parent / "tests" / "public" / "surface.json"


def _without_prose(schema: object) -> object:
    if isinstance(schema, dict):
        prose = {key for key in ("title", "description") if isinstance(schema.get(key), str)}
        return {key: _without_prose(value) for key, value in schema.items() if key not in prose}
    return [_without_prose(each) for each in schema] if isinstance(schema, list) else schema


def surface() -> dict[str, object]:
    functions = {name: value for name in onnxport.__all__ if inspect.isfunction(value := getattr(onnxport, name))}
    return {
        "names": onnxport.__all__,
        "signatures": {name: str(inspect.signature(function)) for name, function in functions.items()},
        "keywords": " ".join(sorted(Options.model_fields)),
        "commands": {
            name: " ".join(sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts)))
            for name, command in command_line.commands.items()
        },
        "exit codes": EXIT_CODES,
        "manifest": _without_prose(Manifest.model_json_schema()),
        "findings": _without_prose(Findings.model_json_schema()),
    }


if __name__ == "__main__":
    PINNED.write_text(json.dumps(surface(), indent=1, sort_keys=True) + "\n")
