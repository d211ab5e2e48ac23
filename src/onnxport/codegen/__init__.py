"""Programs that run a bundle without onnxport: the processing steps, around the calls of the target's runtime."""
