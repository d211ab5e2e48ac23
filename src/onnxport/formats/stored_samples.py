"""The samples that `--save-samples` puts into a bundle: what the device is fed, and what the source made of it."""

from pathlib import Path
from tokenize import TokenError

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from onnxport.core.manifest import WHOLE_MODEL
from onnxport.core.running import HalfFormat
from onnxport.errors import OnnxportError
from onnxport.processing import Array
from onnxport.program.ports import optional

INDEX = "samples.json"


class StoredSet(BaseModel):
    """The saved samples of one part of the model. Files are numbered by position, as devices bind tensors."""

    subject: str = Field(pattern=r"^\w+$")
    samples: list[str] = Field(min_length=1)
    inputs: list[str]
    outputs: list[str]
    tasks: dict[str, str]
    fixed_outputs: list[str]
    originals: list[str] = optional([])
    """The samples' own values, where the inputs do not give them back."""
    half_outputs: dict[str, HalfFormat] = optional({})
    """The outputs that the source computes in 16 bits."""
    rankings: list[list[str]] = optional([])
    """The outputs that share each TopK or NMS."""
    mixes_rows: bool = optional(False)
    tie_limits: list[float] = optional([])
    """How far the scores were moved, for each stored pool of the rows that rounding can give."""

    def stem(self, sample: int, role: str, position: int) -> str:
        """Return the name of a tensor's file, without its suffix.

        `role` is "input", "original", "expected", or "output" for what the device returned.
        """
        prefix = "" if self.subject == WHOLE_MODEL else f"{self.subject}."
        return f"{prefix}sample{sample}.{role}{position}"

    def pool_file(self, sample: int, ranking: int, limit: float) -> str:
        """Return the name of the file with the rows that a ranking can give when its scores move by `limit`."""
        return f"{self.stem(sample, 'ties', ranking)}.{self.tie_limits.index(limit)}.npz"


class StoredIndex(BaseModel):
    sets: list[StoredSet]


def read_index(folder: Path) -> list[StoredSet]:
    """Read the list of the samples that `--save-samples` put into `folder`."""
    try:
        return StoredIndex.model_validate_json((folder / INDEX).read_bytes()).sets
    except ValidationError as error:
        raise OnnxportError(f"{folder / INDEX} is damaged: {error.errors()[0]['msg']}.", "Export again.") from None


def read_array(path: Path) -> Array:
    """Read one .npy file of plain values."""
    try:
        with path.open("rb") as file:
            return np.asarray(np.lib.format.read_array(file, allow_pickle=False))
    except (ValueError, TypeError, EOFError, MemoryError, OverflowError, SyntaxError, TokenError):
        raise OnnxportError(
            f"{path} is not a complete .npy file of plain values.", "Save it with numpy.save, or name raw bytes .bin."
        ) from None
