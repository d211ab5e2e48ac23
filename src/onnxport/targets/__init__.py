"""Targets: each writes the files for one runtime, and says what kinds of model it accepts."""

TARGETS = {
    "onnx": "onnxport.targets.onnx",
    "rknn": "onnxport.targets.rknn",
    "kneron": "onnxport.targets.kneron",
    "ncnn": "onnxport.targets.ncnn",
    "litert": "onnxport.targets.litert",
    "openvino": "onnxport.targets.openvino",
    "qnn": "onnxport.targets.qnn",
    "libspconv": "onnxport.targets.libspconv",
    "sherpa-onnx": "onnxport.targets.sherpa",
}
"""What --to takes, and the package or module that defines its `TARGET`."""
