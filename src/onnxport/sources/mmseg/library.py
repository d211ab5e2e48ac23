"""Importing MMSegmentation, and using its own code to read a config and to build a segmentor."""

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

import torch
from torch.nn import functional

from onnxport.core.job import Job
from onnxport.core.messages import install_extra
from onnxport.errors import OnnxportError, nearest_names
from onnxport.formats.files import require_content
from onnxport.formats.python_config import USE_CONFIG, Config, require_data, walk
from onnxport.sources.mmseg.files import section, tested_dataset
from onnxport.sources.mmseg.options import MmsegOptions, SegmentationOutput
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
_FOR_TRAINING = ("auxiliary_head", "train_cfg", "data_preprocessor", "loss_decode", "sampler")
_NAME_FILES = ("init_cfg", "pretrained", "checkpoint_path", "class_weight")
_OPEN_FILES = ("VPD", "CLIPTextEncoder")
"""Layers whose constructors unpickle a file."""
_SISTER_LIBRARIES = ("mmdet", "mmpretrain")


class _MissingModule(ModuleType):
    """Takes the place of native code that MMSegmentation imports and few networks call. A call of it raises."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*arguments: Any, **keywords: Any) -> None:
            raise RuntimeError(f"{self.__name__}.{name} is part of {_NATIVE[self.__name__]}")

        return 0 if name.isupper() else refuse


@contextmanager
def mmseg_imported() -> Iterator[None]:
    """Import MMSegmentation, and make it the registries' scope for the time of the block."""
    prepare_torchvision()
    replaced = []
    try:
        for name in _NATIVE:
            try:
                import_module(name)
            except ImportError:
                # OneDL's fork guards its use of the operators, and the original imports them regardless.
                sys.modules[name] = _MissingModule(name)
                sys.modules[name].__spec__ = ModuleSpec(name, None)
                replaced.append(name)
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
        for name in replaced:
            del sys.modules[name]


def run_config(path: Path) -> Config:
    """Run a config file, as MMSegmentation does. The user named it, so its code is trusted."""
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
    """Return the config with --cfg-options applied."""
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


class Segmenter(torch.nn.Module):  # type: ignore[misc]
    """One pass of the network: no sliding window, and no test-time augmentation."""

    def __init__(self, segmentor: Any, output: SegmentationOutput) -> None:
        super().__init__()
        self.segmentor, self.output = segmentor, output
        # Heads differ in how they predict, and all end in this resize. Without it they give their own resolution.
        self.head.predict_by_feat = lambda logits, metas: logits

    @property
    def head(self) -> Any:
        heads = self.segmentor.decode_head
        return heads[-1] if isinstance(heads, torch.nn.ModuleList) else heads

    def forward(self, input: Any) -> Any:
        logits = self._logits(input)
        if self.output == "logits":
            return logits
        resized = self._resized(logits, input)
        return resized if self.output == "full-logits" else self._labels(resized)

    def with_labels(self, input: Any) -> tuple[Any, Any]:
        """The logits, and the labels that MMSegmentation makes of them."""
        logits = self(input)
        return logits, self._labels(self._resized(logits, input))

    def slide(self, input: Any, window: tuple[int, int], stride: tuple[int, int]) -> Any:
        """The logits for a larger picture, from MMSegmentation's own sliding window."""
        segmentor, settings, without_resize = self.segmentor, self.segmentor.test_cfg, self.head.predict_by_feat
        segmentor.test_cfg = type(settings)({**settings, "crop_size": window, "stride": stride})
        del self.head.predict_by_feat
        try:
            return segmentor.slide_inference(input, [{}])
        finally:
            segmentor.test_cfg, self.head.predict_by_feat = settings, without_resize

    def _logits(self, input: Any) -> Any:
        return self.segmentor.encode_decode(input, [{"img_shape": input.shape[2:]}])

    def _resized(self, logits: Any, input: Any) -> Any:
        return type(self.head).predict_by_feat(self.head, logits, [{"img_shape": input.shape[2:]}])

    def _labels(self, logits: Any) -> Any:
        if logits.shape[1] > 1:
            return logits.argmax(1)
        return (logits.sigmoid() > self.head.threshold).squeeze(1).long()


def build_segmentor(config: Config, path: Path, *, trusted: bool) -> Any:
    """Build the config's model for inference alone. Nothing is downloaded, and no file that it names is opened.

    Unless it is `trusted`, the config may hold only plain data and registered layers.
    """
    from mmengine.config import ConfigDict
    from mmengine.model import revert_sync_batchnorm
    from mmseg.models import EncoderDecoder
    from mmseg.registry import MODELS

    model = _for_inference(config["model"])
    model["test_cfg"] = model.get("test_cfg") or config.get("test_cfg") or {}  # Early 0.x keeps it outside.
    if not trusted:
        require_data(model, path)
        _require_registered(model, path)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            segmentor = MODELS.build(ConfigDict(model))
    except Exception as error:
        raise OnnxportError(
            f"MMSegmentation cannot build the model of {path}. {error_text(error)}",
            "For layers of your own, give a --config whose custom_imports names their module.",
        ) from None
    if not isinstance(segmentor, EncoderDecoder) or type(segmentor).__name__ == "DepthEstimator":
        raise OnnxportError(
            f"{path} describes a {type(segmentor).__name__}, and this route takes encoder-decoder segmentors.",
            "Export it as a PyTorch module, from file.py:factory.",
        )
    return revert_sync_batchnorm(segmentor).eval()


def _for_inference(value: Any) -> Any:
    """Copy a part of a config without what only training needs, and without the names of files."""
    if isinstance(value, list | tuple):
        return type(value)(map(_for_inference, value))
    if not isinstance(value, dict):
        return value
    kept = {key: _for_inference(part) for key, part in value.items() if key not in (*_FOR_TRAINING, *_NAME_FILES)}
    if "TIMMBackbone" in str(value.get("type")):
        kept["pretrained"] = False  # It downloads by default.
    return kept


def _require_registered(model: Config, path: Path) -> None:
    """Raise unless every layer is a registered one.

    mmengine imports a `type` that it does not know, and calls it: `os.system` would do.
    """
    from mmengine.registry import MODELS as SHARED
    from mmseg.registry import MODELS

    known = {*MODELS.module_dict, *SHARED.module_dict} - {*_OPEN_FILES}
    for layer in (part for part in walk(model) if isinstance(part, dict)):
        scope, _, name = str(layer.get("type", "")).rpartition(".")
        scopes = {scope, str(layer.get("_scope_", ""))} - {"", "mmseg"}
        if scopes - {*_SISTER_LIBRARIES} or ("type" in layer and name not in known and scope not in _SISTER_LIBRARIES):
            raise OnnxportError(
                f"The config inside {path} names {layer.get('type')!r}, which is no plain layer of MMSegmentation.",
                f"{USE_CONFIG} Its custom_imports can add layers.",
            )


def randomize(module: Any, shape: tuple[int, ...]) -> None:
    """Give BatchNorm the statistics of what reaches it, as training does. Without them, the signal dies out."""

    def calibrate(norm: Any, inputs: tuple[Any, ...]) -> None:
        values = inputs[0].transpose(0, 1).flatten(1)
        norm.running_mean.copy_(values.mean(1))
        # After a global pool, a few pictures hardly differ, and their variance would blow up any other.
        norm.running_var.copy_(values.var(1, correction=0) + 0.1 * values.square().mean())
        if norm.affine:
            norm.weight.uniform_(0.5, 1.0, generator=random)
            norm.bias.normal_(0.3, 0.2, generator=random)

    random = torch.Generator().manual_seed(0)
    norms = [part for part in module.modules() if getattr(part, "running_var", None) is not None]
    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    patches = [torch.randn(1, shape[1], across, across, generator=random) for across in (3, 48)]
    pictures = torch.cat([functional.interpolate(1.5 * each, shape[2:], mode="bilinear") for each in patches])
    with torch.no_grad():
        module(pictures + 0.2 * torch.randn(pictures.shape, generator=random))
    for hook in hooks:
        hook.remove()
