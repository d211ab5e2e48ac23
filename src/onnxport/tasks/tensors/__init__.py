"""Plain tensors: outputs whose numbers are the answer, such as the map of a LiDAR backbone."""
