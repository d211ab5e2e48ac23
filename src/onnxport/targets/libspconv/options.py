"""The options of the libspconv target."""

from typing import Annotated

from pydantic import Field

from onnxport.options import EXPORT_ONLY
from onnxport.options.general import LIDAR
from onnxport.options.targets import MetaOptions, NameOptions, TargetOptions
from onnxport.precision import Precision


class LibspconvOptions(TargetOptions, NameOptions, MetaOptions):
    precisions = (Precision.FP16, Precision.INT8)

    output_bound: Annotated[
        int | None,
        Field(gt=0, lt=2**31),
        LIDAR.flag(
            "The most active voxels that libspconv keeps in a layer. Default: from the samples, at least 200000.", "N"
        ),
        EXPORT_ONLY,
    ] = None
