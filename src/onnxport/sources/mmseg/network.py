"""Building a segmentor for inference alone. Nothing is downloaded, and no file that a config names is opened."""

from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from onnxport.errors import OnnxportError
from onnxport.formats.python_config import USE_CONFIG, Config, require_data, walk
from onnxport.sources.mmseg.options import SegmentationOutput
from onnxport.sources.pytorch.failures import error_text

_FOR_TRAINING = ("auxiliary_head", "train_cfg", "data_preprocessor", "loss_decode", "sampler")
_NAME_FILES = ("init_cfg", "pretrained", "checkpoint_path", "class_weight")
_OPEN_FILES = ("VPD", "CLIPTextEncoder")
"""Layers whose constructors unpickle a file."""
_SISTER_LIBRARIES = ("mmdet", "mmpretrain")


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
    if isinstance(value, list | tuple):
        return type(value)(map(_for_inference, value))
    if not isinstance(value, dict):
        return value
    kept = {key: _for_inference(part) for key, part in value.items() if key not in (*_FOR_TRAINING, *_NAME_FILES)}
    return (
        kept | {"pretrained": False} if "TIMMBackbone" in str(value.get("type")) else kept
    )  # It downloads by default.


def _require_registered(model: Config, path: Path) -> None:
    """mmengine imports a `type` that it does not know, and calls it: `os.system` would do."""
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
