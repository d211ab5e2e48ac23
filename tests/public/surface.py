"""Today's public surface, as the lines in which a release lists its own."""

import dataclasses
import inspect

import click

import onnxport
from onnxport.cli import onnxport as command_line
from onnxport.core.manifest import EXIT_CODES, Exported
from onnxport.core.records import Findings
from onnxport.inference.bundle import Bundle
from onnxport.keywords import all_options
from onnxport.recipes import Row
from onnxport.tasks.results import result_attributes
from onnxport.verification.device import DeviceResult


def surface():
    yield from (f"name {name}" for name in onnxport.__all__)
    functions = {name: value for name in onnxport.__all__ if inspect.isfunction(value := getattr(onnxport, name))}
    functions |= {f"bundle.{name}": value for name, value in vars(Bundle).items() if not name.startswith("_")}
    for name, function in functions.items():
        for position, each in enumerate(inspect.signature(function).parameters.values()):
            place = position if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
            # An argument that gains a default can still be given.
            yield f"argument {name}({place}: {each.name})"
            if each.default is not each.empty:
                yield f"argument {name}({place}: {each.name} = {each.default!r})"
    yield from (f"keyword {name}" for name in all_options().keywords())
    for name, command in command_line.commands.items():
        parameters = command.get_params(click.Context(command))
        yield from (f"flag {name} {flag}" for each in parameters for flag in (*each.opts, *each.secondary_opts))
    yield from (f"exit {verdict} {code}" for verdict, code in EXIT_CODES.items())
    yield from (f"key result.{name}" for name in result_attributes())
    yield from (f"key build.exports.{field.name}" for field in dataclasses.fields(Row))
    for name, model in (("manifest", Exported), ("verify", DeviceResult), ("check", Findings)):
        schema = model.model_json_schema()
        yield from set(_keys(name, schema, schema["$defs"]))


def _keys(path, schema, definitions, within=()):
    """Each JSON key by its path, whatever the classes behind it are called."""
    if reference := schema.get("$ref"):
        if reference in within:  # A for-each can hold another.
            return
        schema, within = definitions[reference.rpartition("/")[2]], (*within, reference)
    properties = schema.get("properties", {})
    if "op" in properties:
        path = f"step.{properties['op']['const']}"
    for name, part in properties.items():
        yield f"key {path}.{name}"
        yield from _keys(f"{path}.{name}", part, definitions, within)
    parts = [
        schema.get("items"),
        schema.get("additionalProperties"),
        *schema.get("anyOf", ()),
        *schema.get("oneOf", ()),
    ]
    for part in parts:
        if isinstance(part, dict):
            yield from _keys(path, part, definitions, within)
