"""Kneron's NPUs as a target: an ONNX file that is ready for their toolchain, which does not run here."""
