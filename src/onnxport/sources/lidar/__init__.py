"""A sparse LiDAR network as a source: a training checkpoint, or an ONNX file written for libspconv."""
