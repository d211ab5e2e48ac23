"""The options that hold on every route: the user's data, the number format, and what a build must meet."""

from collections.abc import Callable
from typing import Annotated, Any, Final, Literal

from pydantic import BeforeValidator, Field, PlainSerializer

from onnxport.options.declare import AnyCase, File, Files, Options, Section
from onnxport.precision import Precision

TASK_SECTION = Section("The task", 2)
VERIFICATION = Section("Verification", 3)
SMALLER = Section("Smaller models", 4)
LIDAR = Section("LiDAR", 10)
SPEECH = Section("Speech models", 11)
AUTO: Final = "auto"


def _as_precision(value: Any) -> Any:
    name = str(value).lower()
    if value is None or name == AUTO:
        return value and AUTO
    if name not in list(Precision):
        raise ValueError(f"there is no such number format. The formats are: {', '.join(Precision)}")
    return Precision(name)


def _measure_name(measure: Any) -> str:
    return getattr(measure, "__name__", str(measure))


TaskName = Annotated[str | None, AnyCase, TASK_SECTION.flag("One of: {tasks}. Default: from the model.", "NAME")]
Samples = Annotated[
    Files,
    VERIFICATION.flag(
        "Real inputs: a file, a video, a folder, a list file or a data.yaml. Repeatable.", "PATH", ("--input-img",)
    ),
]
Labels = Annotated[
    File | None, VERIFICATION.flag("The true answers for --samples, to measure accuracy: a folder or a file.", "PATH")
]
Tolerance = Annotated[
    float | None,
    Field(gt=0, lt=1),
    VERIFICATION.flag("The largest relative L2 error that passes. Default: 1e-4 in fp32, 1e-2 in fp16.", "X"),
]
PrecisionChoice = Annotated[
    Precision | Literal["auto"] | None,
    BeforeValidator(_as_precision),
    SMALLER.flag(
        "fp32, fp16, int8 or another format of the target, or auto for the smallest that meets the threshold. "
        "Default: the target's own.",
        "FORMAT",
    ),
]
MinAgreement = Annotated[
    float | None,
    Field(gt=0, le=1),
    SMALLER.flag("The threshold: the least agreement with the source. Default: the task's own.", "X"),
]
Measure = Annotated[
    Literal["embedding", "classes", "labels", "numbers"] | Callable[..., Any] | None,
    PlainSerializer(_measure_name, when_used="json"),
    SMALLER.flag("What agreement means: embedding, classes, labels or numbers. Default: inferred.", "KIND"),
]
PointColumns = Annotated[
    int | None,
    Field(ge=3, le=1024),
    LIDAR.flag(
        "The columns of a point in .bin files. Default: as in the export, or else guessed from the values.", "N"
    ),
]


class SampleOptions(Options):
    samples: Samples = Field([])
    labels: Labels = None
    calibration: Annotated[
        Files,
        SMALLER.flag(
            "Samples that calibrate and choose the build. All of --samples are then for the test. Repeatable.", "PATH"
        ),
    ] = Field([])


class DataOptions(SampleOptions):
    """What the readers of samples and labels are given."""

    point_columns: PointColumns = None


class PrecisionOptions(Options):
    """The number format that the user asked for, and the accuracy that it must keep."""

    precision: PrecisionChoice = None
    min_agreement: MinAgreement = None
    max_drop: Annotated[
        float | None,
        Field(ge=0, lt=1),
        SMALLER.flag("With labels: the most accuracy that may be lost. 0.01 is one percentage point.", "X"),
    ] = None
    time_limit: Annotated[
        float | None, Field(gt=0), SMALLER.flag("Start no new trial after this many seconds. Default: 1800.", "SECONDS")
    ] = None
    recipe: Annotated[
        str | None, SMALLER.flag("Build one quantisation scheme from an earlier search, without searching.", "NAME")
    ] = None

    @property
    def is_auto(self) -> bool:
        return self.precision == AUTO

    @property
    def named_precision(self) -> Precision | None:
        """That of --precision. None for `auto` too."""
        return self.precision if isinstance(self.precision, Precision) else None

    @property
    def asks_for_threshold(self) -> bool:
        """Whether fp16 too is judged by its answers, as integer formats always are."""
        return bool(self.min_agreement) or self.max_drop is not None or self.is_auto

    def asks_for(self, precision: Precision) -> bool:
        """By --precision, or by --recipe: a scheme in floats has the name of its format."""
        return precision in (self.precision, self.recipe)


class ComparisonOptions(Options):
    tolerance: Tolerance = None
    measure: Measure = None


class ExportOptions(ComparisonOptions, PrecisionOptions, SampleOptions):
    task: TaskName = None
    min_accuracy: Annotated[
        float | None,
        Field(gt=0, lt=1),
        VERIFICATION.flag(
            "With labels: the build fails below this accuracy. For an error rate, 1 minus the rate.", "X"
        ),
    ] = None
    save_samples: Annotated[
        bool, VERIFICATION.flag("Store inputs and expected outputs in the bundle, for a check on the device.")
    ] = False
    verify: Annotated[bool, VERIFICATION.flag("Write the files without comparing them with the source.")] = True
