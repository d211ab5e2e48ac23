"""sherpa-onnx as a target, for speech recognisers."""

from onnxport.core.install import install_extra
from onnxport.core.job import Missing
from onnxport.core.target import Target
from onnxport.targets.sherpa.bundle import reopen, write_bundle
from onnxport.targets.sherpa.code import CODE
from onnxport.targets.sherpa.durations import PLACE_DURATIONS
from onnxport.targets.sherpa.files import side_files
from onnxport.targets.sherpa.limits import CHECK_LIMITS
from onnxport.targets.sherpa.metadata import SET_METADATA
from onnxport.targets.sherpa.quantization import quantization_plan
from onnxport.targets.sherpa.recognizer import installed_version

TARGET = Target(
    name="sherpa-onnx",
    accepts=("speech model",),
    options=frozenset({"meta"}),
    precisions=("fp32", "fp16", "int8"),
    checked_in="onnxruntime and sherpa-onnx",
    passes=lambda job: [CHECK_LIMITS, PLACE_DURATIONS, SET_METADATA],
    build=write_bundle,
    quantization=quantization_plan,
    calibrates=False,
    reopen=reopen,
    side_files=side_files,
    missing=lambda: (
        [] if installed_version() else [Missing("sherpa-onnx", install_extra("sherpa"), only_for_checks=True)]
    ),
    caveats=("Your device. The files ran only on the CPU of the computer that exported them.",),
    code=CODE,
)
