"""Which kind of model a folder holds. Its settings tell, before any library is imported or any weight is fetched."""

from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from onnxport.errors import OnnxportError
from onnxport.formats.hub import HubFolder
from onnxport.program.ports import DataKind

_BY_HAND = (
    "To export it yourself, load it in a function that returns (module, example_inputs), and name file.py:function."
)
_SENTENCE_MODULES = ("Transformer", "Pooling", "Normalize", "Dense", "LayerNorm", "Dropout")
_MODULES_WITH_WEIGHTS = ("Dense", "LayerNorm")


@dataclass(frozen=True)
class Kind:
    reader: str
    """The module of this folder that opens it, and the function there."""
    takes: DataKind
    task: str
    libraries: tuple[str, ...] = ("transformers",)


_TIMM = ("timm", "torchvision")
PICTURE_CLASSES = Kind("pictures.classifier", "image", "classification")
PICTURE_EMBEDDING = Kind("pictures.encoder", "image", "embedding")
DETR = Kind("pictures.detector", "image", "detection", ("transformers", *_TIMM))
TIMM_CLASSES = Kind("timm_model.network", "image", "classification", _TIMM)
TIMM_EMBEDDING = Kind("timm_model.network", "image", "embedding", _TIMM)
TEXT_CLASSES = Kind("texts.classifier", "text", "classification")
TEXT_EMBEDDING = Kind("texts.encoder", "text", "embedding", ("sentence_transformers", "transformers"))
CTC = Kind("ctc.recognizer", "audio", "speech")
KINDS = (PICTURE_CLASSES, PICTURE_EMBEDDING, DETR, TIMM_CLASSES, TIMM_EMBEDDING, TEXT_CLASSES, TEXT_EMBEDDING, CTC)


def architecture(folder: HubFolder) -> str:
    names = folder.config.get("architectures")
    named = names[0] if isinstance(names, list) and names else None
    return str(named or folder.config.get("architecture") or folder.config.get("model_type"))


def kind_of(folder: HubFolder) -> Kind:
    """Tell the kind of model from the folder's settings. Raises for one that onnxport does not take."""
    config, name = folder.config, architecture(folder)
    if config.get("quantization_config"):
        raise OnnxportError(f"{folder.name} is quantised already.", "Start from the float model.")
    if config.get("transformers_weights") or (folder.path / "adapter_config.json").exists():
        raise OnnxportError(
            f"{folder.name} keeps weights in other files than model.safetensors.",
            "If you trust them, load the model, merge any adapter, save it with save_pretrained(FOLDER), "
            "and export that folder.",
        )
    if "architecture" in config and config.get("model_type") in (None, "timm_wrapper"):
        return TIMM_EMBEDDING if config.get("num_classes") == 0 else _for_its_problem(TIMM_CLASSES, folder)
    is_encoder = not config.get("is_encoder_decoder") and name.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
    is_encoder &= not name.endswith("LMHeadModel") and "vision_config" not in config
    has_tokenizer = any((folder.path / file).exists() for file in ("tokenizer.json", "tokenizer_config.json"))
    if name.endswith(("ForImageClassification", "ForImageClassificationWithTeacher")):
        return _for_its_problem(PICTURE_CLASSES, folder)
    if name in ("DetrForObjectDetection", "TableTransformerForObjectDetection"):
        return DETR
    if name.endswith("ForCTC") and "conv_dim" in config:
        return CTC
    if name.endswith("ForSequenceClassification") and "vocab_size" in config and "conv_dim" not in config:
        return _for_its_problem(TEXT_CLASSES, folder)
    if sentence_modules(folder):
        return TEXT_EMBEDDING
    if is_encoder and ("num_channels" in config or "image_size" in config):
        return PICTURE_EMBEDDING
    if is_encoder and (has_tokenizer or "vocab_size" in config) and "conv_dim" not in config:
        return TEXT_EMBEDDING
    if "auto_map" in config:
        raise needs_own_code(folder)
    raise OnnxportError(
        f"{folder.name} is a {name}. From the Hub, onnxport takes classifiers and embedding models for pictures and "
        "text, DETR detectors, and Whisper, parakeet and wav2vec2 speech models.",
        _BY_HAND,
    )


def _for_its_problem(classifier: Kind, folder: HubFolder) -> Kind:
    """Give a classifier the task that transformers' pipelines read its logits as.

    They take the sigmoid of a single logit too.
    """
    config = folder.config
    problem, names = config.get("problem_type"), config.get("id2label")
    count = len(names) if isinstance(names, dict) else config.get("num_labels")
    if problem == "regression":
        return replace(classifier, task="tensors")
    if problem == "multi_label_classification" or count == 1:
        return replace(classifier, task="multi-label-classification")
    return classifier


def needs_own_code(folder: HubFolder) -> OnnxportError:
    return OnnxportError(
        f"{folder.name} needs Python code from its own repository, which onnxport never runs.",
        f"Read that code first. {_BY_HAND}",
    )


def sentence_modules(folder: HubFolder) -> list[tuple[str, bool]]:
    """Return the folder of each sentence-transformers module, and whether it has weights of its own there."""
    listed = folder.read_json("modules.json") if (folder.path / "modules.json").exists() else []
    modules = []
    for module in listed if isinstance(listed, list) else [listed]:
        if not isinstance(module, dict) or not all(isinstance(module.get(key), str) for key in ("type", "path")):
            raise OnnxportError(f"The modules.json of {folder.name} is damaged.", "Download or save the model again.")
        library, name = module["type"].partition(".")[0], module["type"].rpartition(".")[2]
        if library != "sentence_transformers":
            raise needs_own_code(folder)
        path = PurePosixPath(module["path"])
        max_depth = 0 if name == "Transformer" else 1
        if name not in _SENTENCE_MODULES or len(path.parts) > max_depth or ".." in module["path"]:
            raise OnnxportError(f"{folder.name} has a {name} module in {path}, which onnxport does not read.", _BY_HAND)
        modules.append((module["path"], name in _MODULES_WITH_WEIGHTS))
    return modules
