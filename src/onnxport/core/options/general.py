"""Options that say what to write and how to check it."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer

from onnxport.core.options.declare import AnyCase, File, Files, Flag, OptionGroup, Pairs

Precision = str
"""The name of a number format. Each target lists its own, and any but fp32 and fp16 is quantised."""
USUAL_PRECISIONS = ("fp32", "fp16", "int8")
DEFAULT_BUDGET = 0.99


def is_quantized(precision: Precision | None) -> bool:
    return precision not in (None, "auto", "fp32", "fp16")


def _file_stem(name: str) -> str:
    if not re.fullmatch(r"\w[\w.+ -]*", name):
        raise ValueError("this is a file name without a folder or a suffix")
    return name


def _as_text(value: Any) -> str:
    return str(value.tolist() if hasattr(value, "tolist") else value).lower()


class TargetOptions(OptionGroup):
    """What to write"""

    chip: Annotated[
        str | None, AnyCase, Flag("The chip, such as rk3588. `check` takes several, with commas.", "NAME")
    ] = None
    toolkit_option: Annotated[
        Pairs, Flag("A setting for the vendor's toolkit, such as optimization_level=2. Repeatable.", "KEY=VALUE")
    ] = Field({})
    meta: Annotated[Pairs, Flag("Metadata to write into the model. Repeatable.", "KEY=VALUE")] = Field({})
    name: Annotated[str, AfterValidator(_file_stem), Flag("The stem of the model files. Default: model.", "STEM")] = (
        "model"
    )


class TaskOptions(OptionGroup):
    """The task"""

    task: Annotated[
        str | None,
        AnyCase,
        Flag(
            "classification, multi-label-classification, embedding, segmentation, detection, speech or tensors. "
            "Default: from the model.",
            "NAME",
        ),
    ] = None
    classes: Annotated[File | None, Flag("The names of the classes: one a line, or YAML or JSON.", "FILE")] = None

    decoder: Annotated[
        str | None,
        AnyCase,
        Flag(
            "A detector's family, such as yolov8, or the columns of its table, such as x1,y1,x2,y2,score,class. "
            "Default: found.",
            "NAME",
        ),
    ] = None
    anchors: Annotated[
        str | None,
        BeforeValidator(_as_text),
        Flag("For a YOLOv5 file that ends at its maps: yolov5, yolov7, or your own, in pixels.", "W,H,..."),
    ] = None
    score_threshold: Annotated[
        float | None, Field(ge=0, lt=1), Flag("The score above which a box counts. Default: the family's.", "X")
    ] = None
    iou_threshold: Annotated[
        float | None, Field(gt=0, le=1), Flag("The overlap above which NMS drops a box. Default: the family's.", "X")
    ] = None


class PrecisionOptions(OptionGroup):
    """Smaller models"""

    _default_budget: float = DEFAULT_BUDGET

    precision: Annotated[
        Precision | None,
        AnyCase,
        Flag(
            "fp32, fp16, int8 or another format of the target, or auto for the smallest that meets the budget. "
            "Default: the target's own.",
            "FORMAT",
        ),
    ] = None
    calibration: Annotated[
        Files, Flag("Samples that calibrate. All of --samples are then for the test. Repeatable.", "PATH")
    ] = Field([])
    min_agreement: Annotated[
        float | None,
        Field(gt=0, le=1),
        Flag("The budget: the least agreement with the source. Default: 0.99, or the task's own.", "X"),
    ] = None
    max_drop: Annotated[
        float | None,
        Field(ge=0, lt=1),
        Flag("With labels: the most accuracy that may be lost. 0.01 is one percentage point.", "X"),
    ] = None
    measure: Annotated[
        Literal["embedding", "classes", "labels", "numbers"] | Callable[..., Any] | None,
        PlainSerializer(lambda measure: getattr(measure, "__name__", str(measure)), when_used="json"),
        Flag("What agreement means: embedding, classes, labels or numbers. Default: inferred.", "KIND"),
    ] = None
    time_limit: Annotated[
        float | None, Field(gt=0), Flag("Start no new trial after this many seconds. Default: 1800.", "SECONDS")
    ] = None
    recipe: Annotated[str | None, Flag("Build one recipe from an earlier search, without searching.", "NAME")] = None

    @property
    def budget(self) -> float:
        return self.min_agreement or self._default_budget

    def with_default_budget(self, budget: float) -> Self:
        copy = self.model_copy()
        copy._default_budget = budget
        return copy

    def budget_for(self, precision: Precision) -> float | None:
        """The least agreement for a build in this format. None where it is held to the limits of rounding."""
        asked = self.min_agreement or self.max_drop is not None or self.precision == "auto"
        return self.budget if is_quantized(precision) or (precision == "fp16" and asked) else None


class VerifyOptions(OptionGroup):
    """Verification"""

    samples: Annotated[
        Files,
        Flag("Real inputs: a file, a folder, a list file or a data.yaml. Repeatable.", "PATH", ("--input-img",)),
    ] = Field([])
    labels: Annotated[
        File | None, Flag("The true answers for --samples, to measure accuracy: a folder or a file.", "PATH")
    ] = None
    tolerance: Annotated[
        float | None,
        Field(gt=0, lt=1),
        Flag("The largest relative L2 error that passes. Default: 1e-4 in fp32, 1e-2 in fp16.", "X"),
    ] = None
    save_samples: Annotated[
        bool, Flag("Store inputs and expected outputs in the bundle, for a check on the device.")
    ] = False
    verify: Annotated[bool, Flag("Write the files without comparing them with the source.")] = True
