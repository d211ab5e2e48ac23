"""Object detection: boxes in a picture or in a point cloud, each with a class and a score."""
