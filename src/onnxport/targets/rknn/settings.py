"""`--toolkit-option`: the user's own arguments for the toolkit's `config`."""

from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue, TypeAdapter

from onnxport.errors import OnnxportError
from onnxport.formats.yaml_files import parse_yaml

_CHANGES_THE_PORTS = "It changes the inputs or outputs in a way that the manifest cannot describe, so leave it out."
_RESERVED = {
    "target_platform": "Use --chip.",
    "mean_values": "Use --mean.",
    "std_values": "Use --std.",
    "quant_img_RGB2BGR": "Use --channel-order.",
    "dynamic_input": "Export once for each size, with --shape.",
    "inputs_yuv_fmt": _CHANGES_THE_PORTS,
    "remove_reshape": _CHANGES_THE_PORTS,
    "remove_weight": "The file would not run by itself, and the simulator would not show that. Leave it out.",
    "compiler_control_file": "That file would not be in the bundle, so leave it out.",
}


def toolkit_settings(given: Mapping[str, str]) -> dict[str, Any]:
    """Values are written as in Python: 2, True, 'mmse' or ['rule']. Quotes may be left out."""
    settings: dict[str, Any] = {}
    for key, text in given.items():
        try:
            value = None if text.strip() == "None" else parse_yaml(text)
            settings[key.strip()] = TypeAdapter(JsonValue).validate_python(value)
        except ValueError:
            raise OnnxportError(
                f"--toolkit-option {key}={text}: the value cannot be read.",
                "Write it as in Python, with names in quotes, such as \"op_target={'111': 'cpu'}\".",
            ) from None
    if isinstance(rules := settings.get("disable_rules"), str):
        settings["disable_rules"] = rules.replace(",", " ").split()
    return refuse_reserved(settings)


def refuse_reserved(settings: dict[str, Any]) -> dict[str, Any]:
    for key in sorted(settings.keys() & _RESERVED.keys()):
        raise OnnxportError(f"--toolkit-option {key} cannot be set.", _RESERVED[key])
    return settings
