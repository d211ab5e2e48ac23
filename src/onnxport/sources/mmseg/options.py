"""The options for an MMSegmentation checkpoint or config."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from onnxport.options import EXPORT_ONLY, AnyCase
from onnxport.options.declare import as_list, as_pairs
from onnxport.options.dense import AnyTaskOptions
from onnxport.options.pytorch import MMSEGMENTATION, CheckpointFile, TracingOptions, TrainingConfigFile

SegmentationOutput = Literal["logits", "full-logits", "labels"]


def _as_settings(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value
    return as_pairs([pair for entry in as_list(value) for pair in re.split(r"\s+(?=[\w.]+=)", str(entry).strip())])


class MmsegOptions(AnyTaskOptions, TracingOptions):
    checkpoint: CheckpointFile = None
    config: TrainingConfigFile = None
    cfg_options: Annotated[
        dict[str, Any],
        BeforeValidator(_as_settings),
        MMSEGMENTATION.flag(
            "Override a setting of the config, such as model.test_cfg.mode=whole. Repeatable.", "KEY=VALUE"
        ),
    ] = Field({})
    output: Annotated[
        SegmentationOutput | None,
        AnyCase,
        MMSEGMENTATION.flag("logits (the default, at the head's resolution), full-logits or labels.", "KIND"),
    ] = None
    random_weights: Annotated[
        bool, MMSEGMENTATION.flag("Export a config that has no checkpoint, to try the architecture."), EXPORT_ONLY
    ] = False
