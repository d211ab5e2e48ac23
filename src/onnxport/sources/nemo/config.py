"""The options that the graph builder understands, with the defaults of NeMo's constructors."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from onnxport.formats.speech import Buffering, Streaming
from onnxport.sources.speech import NotUnderstood

Size = Annotated[int, Field(gt=0, le=1 << 20)]
Reach = Annotated[int, Field(ge=-1, le=10_000)]
"""Frames that attention sees to one side. -1 is all of them."""
HOP_MS = 10
_USUAL_LOOK_AHEAD_MS = 1040
"""That of sherpa-onnx's own export of parakeet-unified."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    NO_EFFECT: ClassVar[tuple[str, ...]] = ()
    """Options that concern only training, or how torch computes the same thing."""

    @classmethod
    def parse(cls, name: str, section: dict[str, Any]) -> Self:
        """Validate the config's section `name`. Raises `NotUnderstood` for an option or a value that has no graph."""
        known = {key: value for key, value in section.items() if key not in ("_target_", *cls.NO_EFFECT)}
        try:
            return cls.model_validate(known)
        except ValidationError as error:
            key = error.errors()[0]["loc"][0]
            raise NotUnderstood(f"{name}.{key} = {str(section.get(str(key)))[:80]}") from None


class Context(Section):
    """How far an encoder looks. That decides whether it can stream, whoever builds its graph."""

    model_config = ConfigDict(extra="ignore")

    n_layers: Size
    d_model: Size
    subsampling: Literal["striding", "dw_striding"] = "striding"
    subsampling_factor: Literal[2, 4, 8, 16, 32] = 4
    causal_downsampling: bool = False
    self_attention_model: str = "rel_pos"
    att_context_style: Literal["regular", "chunked_limited", "chunked_limited_with_rc"] = "regular"
    att_context_size: list[list[Reach]] = Field([[-1, -1]])
    att_chunk_context_size: tuple[list[Reach], list[Reach], list[Reach]] | None = None
    """The left contexts, the chunks and the right contexts that a unified model was trained with."""
    conv_kernel_size: Size = 31
    conv_context_size: Literal["causal"] | tuple[Reach, Reach] | None = None

    @field_validator("att_context_size", mode="before")
    @classmethod
    def _as_choices(cls, value: Any, info: Any) -> Any:
        # With right context, the sizes are for training and buffered decoding: NeMo loads it with full attention.
        if not value or info.data.get("att_context_style") == "chunked_limited_with_rc":
            return [[-1, -1]]
        choices = value if isinstance(value, list) and isinstance(value[0], list) else [value]
        if not all(isinstance(choice, list) and len(choice) == 2 for choice in choices):
            raise ValueError
        return choices

    @property
    def conv_pads(self) -> tuple[int, int]:
        if self.conv_context_size == "causal":
            return self.conv_kernel_size - 1, 0
        return self.conv_context_size or (self.conv_kernel_size // 2, self.conv_kernel_size // 2)

    def overlap(self, right: int) -> int:
        """Frames at the end of a streaming step that the next one computes again. A band's reach adds up by layer."""
        return right * self.n_layers if self.att_context_style == "regular" else 0

    def ways_to_stream(self) -> list[tuple[list[int], Streaming]]:
        """Each attention context that caches can serve, with its steps. The first is the model's default."""
        before, after = self.conv_pads
        if not self.causal_downsampling or after or not before or self.self_attention_model == "rel_pos_local_attn":
            return []
        ways, factor = [], self.subsampling_factor
        for left, right in self.att_context_size:
            if left > 0 and right >= 0:
                frames = 1 + (self.overlap(right) or right)
                steps = Streaming(
                    window=factor + 1 + factor * frames,
                    past=factor + 1,
                    shift=factor * (frames - self.overlap(right)),
                    look_ahead_ms=(frames - 1) * factor * HOP_MS,
                    attention_cache=(self.n_layers, left, self.d_model),
                    convolution_cache=(self.n_layers, self.d_model, before),
                )
                ways.append(([left, right], steps))
        return ways

    def ways_to_buffer(self) -> dict[int, Buffering]:
        """A unified model's window for each look-ahead in milliseconds. The first is the default.

        Several pairs of chunk and right context have one look-ahead. A larger chunk is cheaper, and its last frame sees
        less. So the pair is the most even one whose right context is not the smaller part.
        """
        if self.att_context_style != "chunked_limited_with_rc" or self.self_attention_model == "rel_pos_local_attn":
            return {}
        lefts, chunks, rights = self.att_chunk_context_size or ([], [], [])
        left = max(lefts, default=-1)
        pairs = [(chunk, right) for chunk in chunks for right in rights if chunk > 0 and min(left, right) >= 0]
        ways: dict[int, Buffering] = {}
        for chunk, right in sorted(pairs, key=lambda pair: (pair[0] > pair[1], abs(pair[0] - pair[1]))):
            look_ahead = (chunk - 1 + right) * self.subsampling_factor * HOP_MS
            ways.setdefault(look_ahead, Buffering(left=left, chunk=chunk, right=right))
        default = min(ways, key=lambda each: abs(each - _USUAL_LOOK_AHEAD_MS), default=None)
        return {each: ways[each] for each in sorted(ways, key=lambda each: (each != default, each))}


class EncoderConfig(Context):
    model_config = ConfigDict(extra="forbid")
    NO_EFFECT = (
        *("dropout", "dropout_pre_encoder", "dropout_emb", "dropout_att", "att_context_probs", "untie_biases"),
        *("stochastic_depth_drop_prob", "stochastic_depth_mode", "stochastic_depth_start_layer", "pos_emb_max_len"),
        *("use_pytorch_sdpa", "use_pytorch_sdpa_backends", "sync_max_audio_length", "conv_context_style"),
        "subsampling_conv_chunking_factor",
        *("reduction_position", "reduction_factor", "global_tokens_spacing"),  # Idle, given the limits below.
    )

    feat_in: Size
    feat_out: int = -1
    subsampling_conv_channels: Size | Literal[-1] = -1
    reduction: None = None
    ff_expansion_factor: Size = 4
    n_heads: Size = 4
    self_attention_model: Literal["rel_pos", "rel_pos_local_attn"] = "rel_pos"
    global_tokens: Literal[0, 1] = 0
    """With more, NeMo mixes up the heads and the clips of a batch."""
    global_attn_separate: bool = False
    xscaling: bool = True
    conv_norm_type: Literal["batch_norm", "layer_norm"] = "batch_norm"
    use_bias: bool = True


class Prednet(Section):
    pred_hidden: Size
    pred_rnn_layers: Size
    rnn_hidden_size: Literal[-1] = -1
    NO_EFFECT = ("dropout", "t_max", "forget_gate_bias", "weights_init_scale", "hidden_hidden_bias_scale")


class DecoderConfig(Section):
    normalization_mode: None = None
    NO_EFFECT = ("prednet", "vocab_size", "random_state_sampling", "blank_as_pad")


class Jointnet(Section):
    joint_hidden: Size
    activation: Literal["relu", "tanh", "sigmoid"]
    dropout: float | None = None
    """With it, the last layer has another number."""
    NO_EFFECT = ("encoder_hidden", "pred_hidden")


class JointConfig(Section):
    NO_EFFECT = (
        *("jointnet", "num_classes", "num_extra_outputs", "vocabulary", "log_softmax", "preserve_memory"),
        *("fuse_loss_wer", "fused_batch_size", "experimental_fuse_loss_wer", "masking_prob"),
    )


class CtcConfig(Section):
    add_blank: Literal[True] = True
    NO_EFFECT = ("feat_in", "num_classes", "vocabulary", "init_mode")
