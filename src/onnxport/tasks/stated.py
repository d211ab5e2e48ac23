"""The task that a file's metadata states, as Ultralytics writes it. The file is never read as a model for another."""

from dataclasses import dataclass

from onnxport.core.model import Model, ModelKind
from onnxport.errors import OnnxportError
from onnxport.options.dense import DenseOptions
from onnxport.tasks import FALLBACK


@dataclass(frozen=True)
class StatedHead:
    word: str
    """The value of `task` in the metadata."""
    head: str
    purpose: str
    task: str | None = None
    """The task that reads this head. None where onnxport has none."""

    def allows(self, task: str, options: DenseOptions) -> bool:
        """The features inside any network can serve as an embedding, once --outputs has cut its head off."""
        return task in (self.task, FALLBACK) or (task == "embedding" and bool(options.outputs))

    def refusal(self, flag: str) -> OnnxportError:
        """`flag` is the option that asks for another reading."""
        if self.task is None:
            step = f"That is not supported yet. Leave out {flag} to export the outputs as plain tensors."
        elif flag == "--classes":
            step = f"Add --task {self.task}."
        else:
            step = f"Replace {flag} with --task {self.task}."
        return OnnxportError(
            f"{flag} does not fit: this model has {self.head} head, for {self.purpose} "
            f"(its metadata says task={self.word}).",
            f"{step} If the metadata is wrong, remove it with: onnxport meta FILE --unset task",
        )


_HEADS = (
    StatedHead("classify", "a class", "classification", "classification"),
    StatedHead("detect", "a box", "detection", "detection"),
    StatedHead("semantic", "a label-map", "semantic segmentation", "segmentation"),
    StatedHead("segment", "a mask", "instance segmentation"),
    StatedHead("pose", "a pose", "pose estimation"),
    StatedHead("obb", "an oriented-box", "oriented detection"),
    StatedHead("depth", "a depth", "depth estimation"),
)


def stated_head(model: Model) -> StatedHead | None:
    if model.kind != ModelKind.DENSE:
        return None
    word = model.onnx.metadata_props.get("task", "").strip().lower()
    return next((head for head in _HEADS if head.word == word), None)
