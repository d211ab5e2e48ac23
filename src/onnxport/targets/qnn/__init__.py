"""Qualcomm's NPUs as a target, through onnxruntime's QNN provider."""
