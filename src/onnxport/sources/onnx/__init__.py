"""An ONNX file of ordinary operators as a source."""
