"""Programs that run a bundle without onnxport. They are made of the very functions that verification ran."""
