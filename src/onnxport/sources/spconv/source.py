"""Recognising, loading and inspecting a module with spconv layers. This file does not import torch."""

import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnxport.core.job import Job, Missing
from onnxport.core.messages import install_extra, install_packages
from onnxport.core.model import ModelKind
from onnxport.core.source import ImportedModel, Source
from onnxport.sources.factory import call_factory, factory_parts, forget_factory
from onnxport.sources.spconv.options import SpconvOptions


def _module_of(given: Any) -> Any:
    made = call_factory(given) if factory_parts(given) else given
    return made[0] if isinstance(made, tuple) and len(made) == 2 else made


def _recognises(given: Any) -> bool:
    if isinstance(given, Path) and not (factory_parts(given) and find_spec("spconv") and find_spec("torch")):
        return False
    module = _module_of(given)
    conv = sys.modules.get("spconv.pytorch.conv")  # Whoever made such a module has imported it.
    if conv is None or not isinstance(module, sys.modules["torch"].nn.Module):
        return False
    return any(isinstance(part, conv.SparseConvolution) for part in module.modules())


def _take(given: Any) -> Any:
    """Return the module, and let the next export build a fresh one."""
    try:
        return _module_of(given)
    finally:
        forget_factory()


def _load(given: Any, options: SpconvOptions, job: Job) -> ImportedModel:
    from onnxport.sources.spconv.load import load_module

    parts = factory_parts(given)
    return load_module(_take(given), [parts[0]] if parts else [], options, job)


def _inspect(given: Any, job: Job) -> dict[str, Any]:
    module = _take(given)
    layers = Counter(type(part).__name__ for part in module.modules() if not list(part.children()))
    parameters = sum(weight.numel() for weight in module.parameters())
    return {"form": type(module).__name__, "parameters": parameters, "operators": dict(layers.most_common())}


def _missing() -> list[Missing]:
    needs = (("torch", "PyTorch", install_extra("torch")), ("spconv", "spconv", install_packages("spconv")))
    return [Missing(what, command) for package, what, command in needs if not find_spec(package)]


SOURCE = Source(
    name="spconv",
    gives=ModelKind.SPARSE,
    options=SpconvOptions,
    recognises=_recognises,
    load=_load,
    inspect=_inspect,
    checked_against="The module, in spconv on the CPU",
    missing=_missing,
    export_arguments=lambda path, job: [path, "--checkpoint", "WEIGHTS", "--preset", "DATA_SET"],
)
