"""A parakeet as transformers saves it, translated to NeMo's config and NeMo's names of the weights.

The graph builder and the NumPy reference both start from this translation, so their agreement cannot check it. The
tests compare it with transformers, and a setting that it does not know is refused.
"""

import re
from typing import Any, Literal, TypeVar

import numpy as np
from onnx_ir import DataType
from pydantic import Field, ValidationError

from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import StoredTensor
from onnxport.formats.checkpoint.tensor import Storage, read_safetensors
from onnxport.formats.hub import CONFIG, HubFolder
from onnxport.formats.speech import Vocabulary
from onnxport.processing import Array
from onnxport.sources.nemo.archive import Archive
from onnxport.sources.nemo.config import Section, Size

_MODULES = "nemo.collections.asr.modules"
_NEMO_NAMES = {
    r"^encoder\.subsampling\.layers\.": "encoder.pre_encode.conv.",
    r"^encoder\.subsampling\.linear\.": "encoder.pre_encode.out.",
    r"\.self_attn\.([qkv])_proj\.": r".self_attn.linear_\1.",
    r"\.self_attn\.o_proj\.": ".self_attn.linear_out.",
    r"\.self_attn\.relative_k_proj\.": ".self_attn.linear_pos.",
    r"\.self_attn\.bias_([uv])$": r".self_attn.pos_bias_\1",
    r"\.conv\.norm\.": ".conv.batch_norm.",
    r"^ctc_head\.": "decoder.decoder_layers.0.",
    r"^decoder\.embedding\.": "decoder.prediction.embed.",
    r"^decoder\.lstm\.": "decoder.prediction.dec_rnn.lstm.",
    r"^decoder\.decoder_projector\.": "joint.pred.",
    r"^encoder_projector\.": "joint.enc.",
    r"^joint\.head\.": "joint.joint_net.1.",
}
_OF_ANY_MODEL = (
    *("model_type", "architectures", "transformers_version", "dtype", "torch_dtype", "initializer_range", "use_cache"),
    *("_name_or_path", "is_encoder_decoder", "id2label", "label2id", "problem_type", "chunk_size_feed_forward"),
    *("output_attentions", "output_hidden_states", "return_dict", "bos_token_id", "eos_token_id"),
)
_SAVE_PROCESSOR = "Save the model's processor into its folder with save_pretrained(FOLDER)."
AnySection = TypeVar("AnySection", bound=Section)


class EncoderSettings(Section):
    """With the defaults of transformers, as in the classes below."""

    NO_EFFECT = (
        *_OF_ANY_MODEL,
        *("dropout", "dropout_positions", "layerdrop", "activation_dropout", "attention_dropout"),
        *("max_position_embeddings", "num_key_value_heads"),
    )

    hidden_size: Size = 1024
    num_hidden_layers: Size = 24
    num_attention_heads: Size = 8
    intermediate_size: Size = 4096
    hidden_act: Literal["silu", "swish"] = "silu"
    subsampler_hidden_act: Literal["relu"] = "relu"
    attention_bias: bool = True
    convolution_bias: bool = True
    conv_kernel_size: Size = 9
    subsampling_factor: Literal[2, 4, 8, 16, 32] = 8
    subsampling_conv_channels: Size = 256
    subsampling_conv_kernel_size: Literal[3] = 3
    subsampling_conv_stride: Literal[2] = 2
    num_mel_bins: Size = 80
    scale_input: bool = True


class CtcSettings(Section):
    NO_EFFECT = (*_OF_ANY_MODEL, "encoder_config", "ctc_loss_reduction", "ctc_zero_infinity")

    vocab_size: Size = 1025
    pad_token_id: int = 1024
    """The blank."""


class RnntSettings(Section):
    NO_EFFECT = (*_OF_ANY_MODEL, "encoder_config", "pad_token_id", "max_symbols_per_step")

    vocab_size: Size = 8193
    blank_token_id: int = 8192
    decoder_hidden_size: Size = 640
    num_decoder_layers: Size = 2
    hidden_act: Literal["relu", "tanh", "sigmoid"] = "relu"


class TdtSettings(RnntSettings):
    durations: tuple[int, ...] = (0, 1, 2, 3, 4)


class FeatureSettings(Section):
    NO_EFFECT = ("feature_extractor_type", "processor_class", "padding_side", "padding_value", "return_attention_mask")

    feature_size: int = Field(80, gt=0, le=512)
    sampling_rate: int = Field(16000, gt=2000, le=1 << 20)
    hop_length: Size = 160
    n_fft: Literal[256, 512, 1024, 2048] = 512
    win_length: Size = 400
    preemphasis: float | None = 0.97


_HEADS: dict[str, type[CtcSettings | RnntSettings]] = {
    "parakeet_ctc": CtcSettings,
    "parakeet_rnnt": RnntSettings,
    "parakeet_tdt": TdtSettings,
}


class HubParakeet:
    """The settings of a parakeet. Reading them downloads no weights, so a refusal comes quickly."""

    def __init__(self, folder: HubFolder) -> None:
        self._folder = folder
        self.head = self._parse(_HEADS[folder.config["model_type"]], folder.config, CONFIG)
        self.encoder = encoder = self._parse(EncoderSettings, folder.config.get("encoder_config") or {}, CONFIG)
        if not (extractor := folder.feature_extractor()):
            raise OnnxportError(f"{folder.name} has no preprocessor_config.json.", _SAVE_PROCESSOR)
        self.features = self._parse(FeatureSettings, extractor, "processor")
        blank = self.head.pad_token_id if isinstance(self.head, CtcSettings) else self.head.blank_token_id
        for is_unserved, problem in (
            (blank != self.head.vocab_size - 1, "a blank that is not its last token"),
            (encoder.attention_bias != encoder.convolution_bias, "biases in only some of its layers"),
            (encoder.intermediate_size % encoder.hidden_size, "an intermediate_size that hidden_size does not divide"),
            (self.features.win_length > self.features.n_fft, "a window that is longer than its FFT"),
        ):
            if is_unserved:
                raise OnnxportError(f"{folder.name} has {problem}.", "onnxport exports NVIDIA's own architecture.")
        if self.features.feature_size != encoder.num_mel_bins:
            raise OnnxportError(
                f"The processor of {folder.name} makes {self.features.feature_size} mel bands, "
                f"and the model takes {encoder.num_mel_bins}.",
                _SAVE_PROCESSOR,
            )
        self.vocabulary = _read_vocabulary(folder, blank)

    @property
    def durations(self) -> list[int]:
        return list(self.head.durations) if isinstance(self.head, TdtSettings) else []

    def archive(self) -> Archive:
        """Return the model as a .nemo file would hold it. The weights stay in their safetensors files."""
        folder, features = self._folder, self.features
        stored = [pair for file in folder.weights() for pair in read_safetensors(file).items()]
        weights = {_nemo_name(key): tensor for key, tensor in stored}
        if len(weights) < len(stored):
            raise OnnxportError(f"{folder.name} holds a weight twice.", "Download or save the model again.")
        weights["preprocessor.featurizer.window"] = _stored(np.hanning(features.win_length), folder)
        weights["preprocessor.featurizer.fb"] = _stored(_mel_filters(features)[None], folder)
        config = {"preprocessor": self._preprocessor(), "encoder": self._encoder(), **self._head()}
        return Archive(folder.name, folder.files(), config, weights, vocabulary=self.vocabulary)

    def _parse(self, kind: type[AnySection], settings: Any, where: str) -> AnySection:
        if not isinstance(settings, dict):
            raise OnnxportError(f"The {where} of {self._folder.name} is damaged.", "Download or save the model again.")
        try:
            return kind.model_validate({key: each for key, each in settings.items() if key not in kind.NO_EFFECT})
        except ValidationError as error:
            problem = error.errors()[0]
        setting = f"{self._folder.name} has {problem['loc'][0]} = {str(problem['input'])[:80]} in its {where}"
        if problem["type"] == "extra_forbidden":
            raise OnnxportError(
                f"{setting}, and onnxport does not know that setting.",
                "If it has no effect on the model's answers, remove it from a copy of the folder.",
            )
        raise OnnxportError(f"{setting}. {problem['msg']}.", "onnxport exports NVIDIA's own architecture.")

    def _preprocessor(self) -> dict[str, Any]:
        features = self.features
        return {
            "_target_": f"{_MODULES}.AudioToMelSpectrogramPreprocessor",
            "sample_rate": features.sampling_rate,
            "features": features.feature_size,
            "window_size": None,
            "window_stride": None,
            "n_window_size": features.win_length,
            "n_window_stride": features.hop_length,
            "n_fft": features.n_fft,
            "preemph": features.preemphasis,
            "normalize": "per_feature",
        }

    def _encoder(self) -> dict[str, Any]:
        encoder = self.encoder
        return {
            "_target_": f"{_MODULES}.ConformerEncoder",
            "feat_in": encoder.num_mel_bins,
            "n_layers": encoder.num_hidden_layers,
            "d_model": encoder.hidden_size,
            "n_heads": encoder.num_attention_heads,
            "ff_expansion_factor": encoder.intermediate_size // encoder.hidden_size,
            "subsampling": "dw_striding",
            "use_bias": encoder.attention_bias,
            "xscaling": encoder.scale_input,
            **encoder.model_dump(include={"conv_kernel_size", "subsampling_factor", "subsampling_conv_channels"}),
        }

    def _head(self) -> dict[str, Any]:
        head = self.head
        if isinstance(head, CtcSettings):
            return {"decoder": {"_target_": f"{_MODULES}.ConvASRDecoder"}}
        prednet = {"pred_hidden": head.decoder_hidden_size, "pred_rnn_layers": head.num_decoder_layers}
        jointnet = {"joint_hidden": head.decoder_hidden_size, "activation": head.hidden_act}
        return {
            "decoder": {"_target_": f"{_MODULES}.RNNTDecoder", "prednet": prednet},
            "joint": {
                "_target_": f"{_MODULES}.RNNTJoint",
                "jointnet": jointnet,
                "num_extra_outputs": len(self.durations),
            },
            "decoding": {"durations": self.durations},
        }


def _nemo_name(key: str) -> str:
    for pattern, replacement in _NEMO_NAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _read_vocabulary(folder: HubFolder, count: int) -> Vocabulary:
    """Return the `count` pieces before the blank, with the scores that SentencePiece had for them."""
    if not (tokenizer := folder.settings("tokenizer.json")):
        raise OnnxportError(f"{folder.name} has no tokenizer.json.", _SAVE_PROCESSOR)
    try:
        listed = tokenizer["model"]["vocab"]
        added = {int(each["id"]): str(each["content"]) for each in tokenizer.get("added_tokens") or []}
        if isinstance(listed, dict):  # In BPE, a piece's score is minus its rank among the learnt ones.
            pieces = {int(token): piece for piece, token in listed.items()}
            scores = {token: -float(rank) for rank, token in enumerate(sorted(pieces.keys() - added.keys()))}
        else:
            pieces = {token: str(piece) for token, (piece, _) in enumerate(listed)}
            scores = {token: float(score) for token, (_, score) in enumerate(listed)}
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise OnnxportError(f"The tokenizer.json of {folder.name} cannot be read: {error}.", _SAVE_PROCESSOR) from None
    tokens = (pieces | added).keys() - {count}
    if tokens != set(range(count)):
        raise OnnxportError(
            f"The tokenizer of {folder.name} has {len(tokens)} tokens beside the blank, and the model has {count}.",
            _SAVE_PROCESSOR,
        )
    pieces |= added
    return Vocabulary([pieces[token] for token in range(count)], [scores.get(token, 0.0) for token in range(count)])


def _mel_filters(features: FeatureSettings) -> Array:
    """Return Slaney's triangles of equal area, [mels, bins]. His scale is linear up to 1 kHz, which is mel 15."""
    highest, step = features.sampling_rate / 2, np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(highest / 1000) / step, features.feature_size + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))[:, None]
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    bins = np.linspace(0, highest, features.n_fft // 2 + 1)
    triangles = np.minimum((bins - low) / (middle - low), (high - bins) / (high - middle))
    return np.asarray(np.maximum(triangles, 0) * 2 / (high - low))


def _stored(array: Array, folder: HubFolder) -> StoredTensor:
    values = np.ascontiguousarray(array, np.float32)
    storage = Storage(DataType.FLOAT, folder.path, size=values.nbytes, content=values.tobytes())
    strides = tuple(stride // values.itemsize for stride in values.strides)
    return StoredTensor(storage, DataType.FLOAT, 0, values.shape, strides)
