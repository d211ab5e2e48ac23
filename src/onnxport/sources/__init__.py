"""Sources: each reads one kind of model file, and says what kind of model it gives."""

SOURCES = [
    f"onnxport.sources.{folder}"
    for folder in ("whisper", "hub", "lidar", "pillars", "onnx", "nemo", "mmseg", "spconv", "pytorch")
]
"""The packages or modules that define a `SOURCE`, in the order in which they are asked about a file."""
