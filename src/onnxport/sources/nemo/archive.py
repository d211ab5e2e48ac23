"""The .nemo container and the vocabulary in it. It is a tar archive, a compressed one, or a folder of its members."""

import math
import struct
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from onnxport.errors import OnnxportError
from onnxport.formats import onnx_wire as wire
from onnxport.formats.checkpoint import StoredTensor, read_checkpoint, state_dict_of
from onnxport.formats.checkpoint.read import MAX_EXPANSION
from onnxport.formats.files import head, require_content
from onnxport.formats.speech import Vocabulary
from onnxport.formats.yaml_files import parse_yaml

CONFIG, WEIGHTS = "model_config.yaml", "model_weights.ckpt"
_TOKENIZER = ".model"
_GZIP = b"\x1f\x8b"
_MAX_SMALL_MEMBER = 1 << 26
_AGAIN = "Download or save it again."
# Field numbers in SentencePiece's protobuf messages.
_PIECES = 1
_TEXT, _SCORE = 1, 2


@dataclass(frozen=True)
class Place:
    """Where the checkpoint is: all of `path`, or `length` bytes of it."""

    path: Path
    offset: int = 0
    length: int | None = None


@dataclass(frozen=True)
class Archive:
    name: str
    """What messages call the model."""
    files: list[Path]
    config: dict[str, Any]
    weights: dict[str, StoredTensor]
    checkpoint: Place | None = None
    """None for a model in transformers' layout, which NeMo cannot load."""
    tokenizer: bytes | None = None
    """The SentencePiece model."""
    vocabulary: Vocabulary | None = None
    """Only where it comes from neither that model nor the config."""

    @property
    def nemo_version(self) -> str:
        return str(self.config.get("nemo_version") or "")

    @property
    def parameters(self) -> int:
        return sum(math.prod(w.shape) for key, w in self.weights.items() if not key.startswith("preprocessor."))


def looks_like_nemo(path: Path) -> bool:
    if not path.is_file():
        return (path / CONFIG).is_file()
    start = head(path, 4096)
    if start.startswith(_GZIP):
        try:
            start = zlib.decompressobj(wbits=31).decompress(start, 512)
        except zlib.error:
            return False
    return start[257:262] == b"ustar"


def read_archive(path: Path, scratch: Path) -> Archive:
    """Read the config, the tokeniser and the list of weights.

    The weights stay where they are. Only a compressed archive has its checkpoint unpacked, into `scratch`.
    """
    members, checkpoint = _read_folder(path) if path.is_dir() else _read_tar(path, scratch)
    if CONFIG not in members or checkpoint is None:
        lacking = WEIGHTS if CONFIG in members else CONFIG
        raise OnnxportError(f"{path} is not a complete NeMo model: it holds no {lacking}.", _AGAIN)
    config = _parse_config(members[CONFIG], path)
    try:
        weights = state_dict_of(read_checkpoint(checkpoint.path, checkpoint.offset, checkpoint.length))
    except OnnxportError as error:
        raise OnnxportError(error.message.replace(str(checkpoint.path), f"{WEIGHTS} in {path}"), error.hint) from None
    tokenizer = _tokenizer_name(config)
    files = [path / name for name in (CONFIG, WEIGHTS, tokenizer) if name in (*members, WEIGHTS)]
    return Archive(str(path), files if path.is_dir() else [path], config, weights, checkpoint, members.get(tokenizer))


def _is_small_member(name: str, size: int) -> bool:
    return (name == CONFIG or name.endswith(_TOKENIZER)) and size <= _MAX_SMALL_MEMBER


def _read_folder(folder: Path) -> tuple[dict[str, bytes], Place | None]:
    files = [file for file in sorted(folder.iterdir()) if file.is_file()]
    members = {file.name: file.read_bytes() for file in files if _is_small_member(file.name, file.stat().st_size)}
    return members, Place((folder / WEIGHTS).absolute()) if folder / WEIGHTS in files else None


def _read_tar(path: Path, scratch: Path) -> tuple[dict[str, bytes], Place | None]:
    """Return the small members by name, and where the checkpoint is.

    Nothing is extracted under a name that the archive chooses, and links are passed over.
    """
    require_content(path)
    compressed = head(path).startswith(_GZIP)
    room = MAX_EXPANSION * path.stat().st_size
    members = {}
    checkpoint = None
    try:
        with tarfile.open(path, "r:gz" if compressed else "r:") as archive:
            for member in archive:
                room -= tarfile.BLOCKSIZE + member.size
                if member.size < 0 or room < 0:
                    raise ValueError(f"it expands to more than {MAX_EXPANSION} times its size")
                name = PurePosixPath(member.name).name
                if not member.isreg() or not (content := archive.extractfile(member)):
                    continue
                if name == WEIGHTS and (compressed or member.issparse()):
                    with tempfile.NamedTemporaryFile(dir=scratch, suffix=".ckpt", delete=False) as copy:
                        while chunk := content.read(1 << 20):
                            copy.write(chunk)
                    checkpoint = Place(Path(copy.name).absolute())
                elif name == WEIGHTS:
                    checkpoint = Place(path.absolute(), member.offset_data, member.size)
                elif _is_small_member(name, member.size):
                    members[name] = content.read()
    except (tarfile.TarError, zlib.error, EOFError, ValueError, OverflowError, MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise OnnxportError(f"{path} is truncated or damaged: {error}.", _AGAIN) from None
    return members, checkpoint


def _parse_config(text: bytes, path: Path) -> dict[str, Any]:
    try:
        config = parse_yaml(text)
        if not isinstance(config, dict):
            raise ValueError("it is not a mapping")
    except ValueError as error:
        raise OnnxportError(f"{CONFIG} in {path} cannot be read: {error}.", _AGAIN) from None
    return config


def _tokenizer_name(config: dict[str, Any]) -> str:
    """Return the file name of the SentencePiece model, or "" if there is none.

    Old archives name the file by its path on the machine that trained it.
    """
    section = config.get("tokenizer")
    if not isinstance(section, dict) or str(section.get("type")).lower() != "bpe":
        return ""
    return PurePosixPath(str(section.get("model_path") or "tokenizer.model").removeprefix("nemo:")).name


def read_vocabulary(tokenizer: bytes | None, listed: Any) -> Vocabulary:
    """Return the pieces that the model's classes stand for. Raises ValueError if there are none.

    As in NeMo, they come from the SentencePiece model `tokenizer`, or else from the config's `listed` ones.
    """
    if tokenizer is None:
        if not isinstance(listed, list) or not listed:
            raise ValueError("it has neither a tokenizer nor a vocabulary")
        return Vocabulary([str(piece) for piece in listed])
    pieces, scores = [], []
    try:
        for entry in wire.fields(tokenizer, 0, len(tokenizer)):
            if entry.number == _PIECES:
                parts = {
                    p.number: tokenizer[p.payload : p.end] for p in wire.fields(tokenizer, entry.payload, entry.end)
                }
                pieces.append(parts[_TEXT].decode())
                scores.append(struct.unpack("<f", parts.get(_SCORE, bytes(4)))[0])
    except (wire.WireError, KeyError, struct.error, UnicodeDecodeError):
        raise ValueError("its tokenizer is damaged") from None
    return Vocabulary(pieces, scores)
