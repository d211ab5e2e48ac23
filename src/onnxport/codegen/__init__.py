"""Programs that run a bundle without onnxport: the host steps, around the calls of the target's runtime."""
