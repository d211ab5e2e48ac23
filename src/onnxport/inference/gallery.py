"""`run --gallery`: known people or things, and the name of each embedding that is near enough to one of them."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from onnxport.core.gallery import measured_threshold
from onnxport.core.manifest import Manifest
from onnxport.core.messages import some_of
from onnxport.core.running import Sample
from onnxport.errors import OnnxportError
from onnxport.processing import Array
from onnxport.tasks.regions.results import Regions
from onnxport.tasks.results import Result

_MAGIC = b"onnxport gallery 1\n"
_HEADER = struct.Struct("<64sII")
"""After the magic: the build's digest as text, the size of an embedding, and the count. gallery.c writes the same."""
_NAME_BYTES = 128
_CLEARLY_LARGER = 2
"""In a photo for the gallery, the largest region must have this many times the area of any other."""
_FORM = "Give a folder with a subfolder of pictures for each name, or with pictures such as Ada.jpg."


def threshold_for(manifest: Manifest, given: float | None) -> float:
    """Return the user's threshold, or else the one that was measured for this build."""
    if given is not None:
        return given
    if measured := measured_threshold(manifest):
        return measured
    raise OnnxportError(
        "No threshold was measured for this build, so it cannot tell who is unknown.",
        "Build it with labels, on 60 or more pictures of 10 or more identities. Or give --match-threshold.",
    )


@dataclass(frozen=True)
class Gallery:
    names: list[str]
    embeddings: Array
    """A vector of length 1 for each name. A name can come several times."""
    threshold: float

    @classmethod
    def of_samples(
        cls, folder: Path, samples: Iterable[tuple[Path, Sample]], run: Callable[[Sample], Result], threshold: float
    ) -> Self:
        """Enrol the samples in `folder`, each given with its file, under the name of its subfolder or file."""
        names, embeddings, unclear = [], [], []
        for file, sample in samples:
            path = file.relative_to(folder)
            if (embedding := _only_embedding(run(sample))) is None:
                unclear.append(path.as_posix())
            else:
                names.append(path.parts[0] if len(path.parts) > 1 else path.stem)
                embeddings.append(embedding)
        if unclear:
            raise OnnxportError(
                f"In these pictures in {folder}, the detector finds nothing, or several things of a similar size: "
                f"{some_of(unclear)}.",
                "Each must show one person or thing, with some room around it. Crop or remove them.",
            )
        return cls(names, np.stack(embeddings), threshold)

    @classmethod
    def read(cls, path: Path, manifest: Manifest, threshold: float) -> Self:
        """Read a gallery that a generated C library has saved. Raise if another build made it."""
        with path.open("rb") as file:
            if file.read(len(_MAGIC)) != _MAGIC or len(header := file.read(_HEADER.size)) < _HEADER.size:
                raise OnnxportError(f"{path} is neither a folder nor a gallery that the C library saved.", _FORM)
            content = file.read()
        build, size, count = _HEADER.unpack(header)
        if not manifest.application or build != str(manifest.application.build).encode():
            raise OnnxportError(
                f"{path} was made by another build, whose embeddings cannot be compared with those of this one.",
                "Enrol the pictures again into a new file, or give their folder.",
            )
        if len(content) != count * (_NAME_BYTES + 4 * size):
            raise OnnxportError(f"{path} is damaged: it does not have the size that it states.", "Restore it.")
        entries = np.frombuffer(content, [("name", f"S{_NAME_BYTES}"), ("embedding", "<f4", (size,))])
        if not np.allclose(np.linalg.norm(entries["embedding"].astype(np.float64), axis=1), 1, atol=1e-3):
            raise OnnxportError(f"{path} is damaged: an embedding does not have the length 1.", "Restore it.")
        return cls([name.decode(errors="replace") for name in entries["name"]], entries["embedding"], threshold)

    def identify(self, result: Result) -> Result:
        """Return the result with the name of the nearest entry for each embedding, or None where that is too far."""
        assert result.embeddings is not None
        cosines = result.embeddings.astype(np.float64) @ self.embeddings.T
        best = cosines.max(1, initial=-1)
        identities = [
            self.names[row.argmax()] if self.names and cosine >= self.threshold else None
            for row, cosine in zip(cosines, best, strict=True)
        ]
        return replace(result, identities=identities, similarities=np.minimum(best, 1).tolist())


def _only_embedding(result: Result) -> Array | None:
    embeddings = result.embeddings
    if embeddings is None or not len(embeddings):
        return None
    at = 0
    if isinstance(result, Regions):
        at, *others = np.argsort(-result.areas, kind="stable")
        if others and result.areas[at] < _CLEARLY_LARGER * result.areas[others[0]]:
            return None
    return np.asarray(embeddings[at]) if embeddings[at].any() else None
