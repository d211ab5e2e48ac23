"""The tensors of a detector's checkpoint: taking those that a config asks for, and accounting for the rest."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxport.core.job import Job
from onnxport.core.messages import some_of
from onnxport.errors import OnnxportError
from onnxport.formats.checkpoint import Inert, StoredTensor, read_checkpoint
from onnxport.processing import Array
from onnxport.sources.lidar.settings import CHECK_CONFIG

NORM = ("weight", "bias", "running_mean", "running_var")
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_COUNTERS = ("num_batches_tracked", "global_step")
_OTHER_DETECTORS = ("roi_head", "point_head", "pfe", "vfe", "backbone_3d", "map_to_bev_module", "fuser", "img_backbone")
"""Parts that run at inference wherever a checkpoint has them."""
_FIRST_OF_A_NECK = (
    *("backbone_2d.blocks.0.1.weight", "neck.blocks.0.1.weight"),
    *("pts_backbone.blocks.0.0.weight", "backbone.blocks.0.0.weight"),
)


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    """Return every tensor of a checkpoint, by its dotted path."""
    return dict(_tensors(read_checkpoint(path), "", set()))


def _tensors(content: Any, prefix: str, seen: set[int], depth: int = 16) -> Iterator[tuple[str, StoredTensor]]:
    """Every tensor under its dotted path, through dictionaries, lists and pickled modules."""
    if isinstance(content, StoredTensor):
        yield prefix.removesuffix("."), content
    elif isinstance(content, Mapping | list | tuple) and depth and id(content) not in seen:
        seen.add(id(content))
        if not isinstance(content, Mapping):
            content = {str(index): item for index, item in enumerate(content)}
        state = content.state if isinstance(content, Inert) and isinstance(content.state, Mapping) else {}
        for part in (content, *(state.get(name) for name in _MODULE_PARTS)):
            if not isinstance(part, Mapping):
                continue
            for key, value in part.items():
                if isinstance(key, str):
                    yield from _tensors(value, f"{prefix}{key}.", seen, depth - 1)


def under(prefix: str, tensors: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors whose keys start with `prefix`, without it."""
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def prefixes_of(name: str, tensors: Mapping[str, StoredTensor]) -> list[str]:
    """What stands before `name` in each key that ends with it. Moving averages come last."""
    found = [key.removesuffix(name) for key in tensors if f".{key}".endswith(f".{name}")]
    return sorted(found, key=_is_moving_average)


def note_other_copies(prefixes: list[str], job: Job) -> None:
    """Report the networks under all but the first prefix, which are not exported.

    That is only a warning for a moving average, since a framework then tests the first one too.
    """
    for other in prefixes[1:]:
        taken = f"The network under {prefixes[0]!r} was taken, and not the one under {other!r}."
        if _is_moving_average(other) and not _is_moving_average(prefixes[0]):
            job.warn(taken)
        else:
            job.doubt(f"{taken} Save the weights that you want in a checkpoint of their own.")


def _is_moving_average(prefix: str) -> bool:
    return "ema" in prefix.lower()


def read_finite(tensor: StoredTensor, key: str, path: Path) -> Array:
    values = tensor.numpy().astype(np.float32)
    if not np.isfinite(values).all():
        raise OnnxportError(f"{path}: {key} is not finite.", "Training diverged: take an earlier checkpoint.")
    return values


class Weights:
    """The weights of one detector, by the names that its framework gives them. It notes which were taken."""

    def __init__(self, path: Path, tensors: Mapping[str, StoredTensor], first_part: str) -> None:
        """`first_part` is the prefix of one of the detector's parts, such as its sparse backbone."""
        root, _, self._first = first_part.removesuffix(".").rpartition(".")
        self.path = path
        self._idle: set[str] = set()
        self._all = under(f"{root}." if root else "", tensors)
        self._left = {key for key in self._all if not key.endswith(_COUNTERS)}
        self.described_by = "the config"

    def take(self, key: str, shape: tuple[int, ...], why: str = "") -> Array:
        """Read a weight, which must have this shape. `why` ends the message if it has another."""
        if key not in self._all:
            raise self.mismatch(f"it lacks {key}")
        if (found := self._all[key].shape) != shape:
            raise self.mismatch(f"{key} has the shape {list(found)}, and the config asks for {list(shape)}{why}")
        self._left.discard(key)
        return read_finite(self._all[key], key, self.path)

    def take_first_part(self, name: str) -> None:
        """Mark the first part as taken, since other code reads it. Raises unless it is called `name`."""
        if name != self._first:
            raise self.mismatch(f"it has no {name}")
        self._left = {key for key in self._left if not key.startswith(f"{name}.")}

    def leave_out(self, prefix: str) -> None:
        """Allow the weights under `prefix` to stay unused: the framework computes that branch and ignores it."""
        self._idle |= {key for key in self._left if key.startswith(f"{prefix}.")}

    def mismatch(self, cause: str) -> OnnxportError:
        return OnnxportError(f"{self.path} does not fit {self.described_by}: {cause}.", CHECK_CONFIG)

    def account_for_the_rest(self, job: Job) -> None:
        """Raise for unused weights that inference needs, and warn of the others.

        A layer that both sides of the comparison lack would not show in it.
        """
        used = {_part_of(key) for key in self._all.keys() - self._left if not key.endswith(_COUNTERS)}
        if surplus := sorted(key for key in self._left - self._idle if _part_of(key) in {*used, *_OTHER_DETECTORS}):
            raise self.mismatch(f"it also has {some_of(surplus)}")
        if self._left:
            job.warn(f"The boxes do not depend on these weights, which were left out: {some_of(sorted(self._left))}.")

    def account_for_all_but_the_backbone(self, map_channels: int | None, job: Job, next_step: str = "") -> None:
        """Warn of the parts that are left out. Raises if the neck does not take a map of `map_channels`."""
        rest = {key for key in self._left if not key.startswith(f"{self._first}.")} if self._first else set()
        is_fused = any("fus" in _part_of(key) for key in rest)  # Then the neck takes a camera's map too.
        for key in sorted(rest.intersection(_FIRST_OF_A_NECK)):
            shape = self._all[key].shape
            if not is_fused and map_channels is not None and len(shape) == 4 and shape[1] != map_channels:
                raise OnnxportError(
                    f"The backbone's map would have {map_channels} channels, and the neck in {self.path} takes "
                    f"{shape[1]} ({key}). The grid's height or a padding, such as last_pad, is not that of training.",
                    "Give the training config with --config, or check --point-range and --voxel-size.",
                )
        sizes = Counter[str]()
        for key in sorted(key for key in self._left if not key.endswith(NORM[2:])):
            sizes[_part_of(key)] += math.prod(self._all[key].shape)
        if parts := [part for part in sizes if part != self._first and rest]:
            share = 1 - sizes[self._first] / (sizes.total() or 1)
            amount = f"{share:.0%}" if share >= 0.01 else "under 1%"
            job.warn(
                f"Only the sparse backbone is in the bundle. Left out of {self.path.name}: {', '.join(parts[:12])} "
                f"({amount} of the parameters). {next_step}".strip()
            )


def _part_of(key: str) -> str:
    return key.partition(".")[0]
