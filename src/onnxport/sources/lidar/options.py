"""The options for a checkpoint with a sparse backbone, or for a file that was written for libspconv."""

from onnxport.options.lidar import DetectorOptions, SparseOptions


class LidarOptions(SparseOptions, DetectorOptions):
    pass
