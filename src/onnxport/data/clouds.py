"""Raw point clouds. A .bin file states neither its type nor its columns, and a wrong guess raises no error."""

from pathlib import Path

import numpy as np

from onnxport.core.errors import OnnxportError
from onnxport.processing import Array

_MOST_COLUMNS = 16
_LOOKED_AT = 100_000
_AS_NPY = "Save the cloud as an .npy file of [points, columns], which states both."


def read_bin(path: Path, expected_columns: int) -> Array:
    """[points, columns] in the stored type, float32 or float16. `expected_columns` settles a tie."""
    data = path.read_bytes()
    with np.errstate(all="ignore"):
        readings = [np.frombuffer(data, t) for t in ("<f4", "<f2") if len(data) % np.dtype(t).itemsize == 0]
        clouds = [values.reshape(-1, n) for values in readings if (n := _columns(values, expected_columns))]
        # Read as float32, pairs of float16 are absurdly large or small. Read as float16, half of float32 is noise.
        for smallest in (1e-5, 0):
            for cloud in clouds:
                sizes = np.abs(cloud[:: 1 + len(cloud) // _LOOKED_AT, :3].astype(np.float32))
                sizes = sizes[sizes > 0]
                tiny = sizes < smallest if cloud.itemsize == 4 else False
                if np.count_nonzero((sizes > 1e4) | tiny) <= 0.01 * sizes.size and not _is_half_of_float32(cloud):
                    return cloud
    raise OnnxportError(f"{path} is not a cloud of float32 or float16 points with x, y and z in metres.", _AS_NPY)


def _is_half_of_float32(cloud: Array) -> bool:
    """float32 values with few digits have zeros for their low halves."""
    return cloud.itemsize == 2 and cloud.size % 2 == 0 and not (cloud.ravel().view("<u2")[::2] & 0x1FFF).any()


def _columns(values: Array, expected: int) -> int | None:
    """The period of the values: x, y, z and the features each have a distribution of their own."""
    counts = [count for count in range(3, _MOST_COLUMNS + 1) if len(values) % count == 0]
    start = np.nan_to_num(values[:_LOOKED_AT].astype(np.float32))
    ranks = np.stack([np.searchsorted(np.sort(each), each) / len(start) for each in (start, np.abs(start))])
    ranks -= ranks.mean(1, keepdims=True)

    def explained(count: int) -> float:
        """The share of the variance that lies between the columns, less what chance gives."""
        means = ranks[:, : len(start) // count * count].reshape(2, -1, count).mean(1)
        return float(np.mean(means**2) / max(np.mean(ranks**2), 1e-12)) - 4 * count / len(start)

    scores = {count: explained(count) for count in range(3, min(_MOST_COLUMNS, len(start)) + 1)}
    best = max(scores.values(), default=0)
    if best < 0.02 or len(start) < 20 * _MOST_COLUMNS:
        return next((count for count in (expected, *counts) if count >= 3 and len(values) % count == 0), None)
    # A period that does not divide the file means that it was cut short.
    return next((count for count in counts if scores[count] >= 0.95 * best), None)
