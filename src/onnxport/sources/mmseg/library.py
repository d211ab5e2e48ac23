"""Importing MMSegmentation, and reading configs with its own code."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from onnxport.core.job import Job
from onnxport.core.messages import install_extra
from onnxport.errors import OnnxportError, nearest_names
from onnxport.formats.files import require_content
from onnxport.formats.python_config import Config
from onnxport.sources.mmseg.files import section
from onnxport.sources.mmseg.options import MmsegOptions
from onnxport.sources.mmseg.testing import tested_dataset
from onnxport.sources.pytorch.failures import error_text
from onnxport.sources.torchvision_ops import prepare_torchvision

_NATIVE = {
    "cv2": "OpenCV, which cannot load here. Install libGL and glib (apt install libgl1 libglib2.0-0)",
    "mmcv._ext": "mmcv's compiled operators, which are not installed and have no ONNX form",
}
_READ = ("model", "data", "test_dataloader")
"""The parts of a config that an export depends on. The others are mostly variables that were copied into these."""
_PREPARATION = ("data_preprocessor", "img_norm_cfg", "test_pipeline")
"""Variables that say how pictures are prepared, which the weights cannot contradict."""


class _StandIn(ModuleType):
    """For native code that MMSegmentation imports and few networks call."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*arguments: Any, **keywords: Any) -> None:
            raise RuntimeError(f"{self.__name__}.{name} is part of {_NATIVE[self.__name__]}")

        return 0 if name.isupper() else refuse


@contextmanager
def mmseg_imported() -> Iterator[None]:
    """With mmseg as the registries' scope, which is then put back."""
    prepare_torchvision()
    stood_in = []
    try:
        for name in _NATIVE:
            try:
                import_module(name)
            except ImportError:
                # OneDL's fork guards its use of the operators, and the original imports them regardless.
                sys.modules[name] = _StandIn(name)
                sys.modules[name].__spec__ = ModuleSpec(name, None)
                stood_in.append(name)
        try:
            import_module("mmseg.models")
        except Exception as error:
            raise OnnxportError(
                f"MMSegmentation cannot be imported. {error_text(error)}",
                f"In an environment without an older MMSegmentation, run: {install_extra('mmseg')}\n  "
                "To keep mmsegmentation 1.2.2, install ftfy, regex and an mmcv below 2.2.",
            ) from None
        from mmengine.registry import DefaultScope

        with DefaultScope.overwrite_default_scope("mmseg"):
            yield
    finally:
        for name in stood_in:
            del sys.modules[name]


def run_config(path: Path) -> Config:
    """The user named this file, so it runs, as it does in MMSegmentation."""
    from mmengine.config import config as mmengine

    require_content(path, "a config")
    try:
        # For `_base_ = "mmseg::..."`, mmengine asks pkg_resources, which setuptools no longer has.
        with patch.multiple(mmengine, is_installed=_package_folder, get_installed_path=_package_folder):
            return dict(mmengine.Config.fromfile(str(path)).to_dict())
    except (Exception, SystemExit) as error:
        cause = error_text(error).partition(" At ")[0]
        raise OnnxportError(f"The config {path} cannot be loaded. {cause}", "Check it and its _base_ files.") from None


def _package_folder(distribution: str) -> str | None:
    spec = find_spec({"mmsegmentation": "mmseg"}.get(distribution, distribution))
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def with_overrides(config: Config, options: MmsegOptions, job: Job) -> Config:
    from mmengine.config import Config as Merger
    from mmengine.config import DictAction

    for key, value in options.cfg_options.items():
        root = key.partition(".")[0]
        if root not in config:
            raise OnnxportError(f"--cfg-options {key}: the config has no {root}.", nearest_names(root, config, 3))
        if root not in _READ:
            used = " and ".join(name for name in _READ if name in config)
            problem = f"--cfg-options {key} does not reach the copies of {root} in {used}, which the export reads."
            if root in _PREPARATION and _is_copied(root, config):
                raise OnnxportError(problem, f"Set the key inside {used}, or give --mean, --std and --shape.")
            job.warn(problem)
        try:
            merger = Merger({root: config[root]})
            merger.merge_from_dict({key: DictAction._parse_iterable(value) if isinstance(value, str) else value})
        except Exception as error:
            raise OnnxportError(
                f"--cfg-options {key}={value} does not fit the config: {error}", "Write it as model.key.0.key=value."
            ) from None
        config = config | merger.to_dict()
    return config


def _is_copied(variable: str, config: Config) -> bool:
    """Whether the parts that an export reads have their own form of a variable in `_PREPARATION`."""
    if variable == "data_preprocessor":
        return bool(section(config, "model").get(variable))
    return bool(tested_dataset({key: config[key] for key in config if key != variable})["pipeline"])


def dataset_facts(dataset: Config) -> Config:
    """The classes and palette that a config gives, itself or through the type of its data set."""
    from mmseg.registry import DATASETS

    import_module("mmseg.datasets")
    kind = dataset.get("type")
    known = getattr(DATASETS.module_dict.get(kind) if isinstance(kind, str) else kind, "METAINFO", {})
    own = dataset.get("metainfo") or dataset
    return dict(own if isinstance(own, dict) and own.get("classes") else known)
