"""sherpa-onnx as a target, for speech recognisers."""
