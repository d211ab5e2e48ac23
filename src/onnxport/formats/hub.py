"""A model in the layout of the Hugging Face Hub: a folder with a config.json, saved or in the download cache.

`resolve` brings only the settings. The weights follow when a source asks for them, so a refusal costs no download.
A repository that holds a .nemo file in place of those has its settings in that file, so `resolve` brings it too.
Downloads go through huggingface_hub, with its cache, token and offline settings.
"""

import io
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from onnxport.core.messages import log, some_of
from onnxport.errors import OnnxportError
from onnxport.formats.files import read_text, require_content
from onnxport.processing.base import optional

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_PREFIX, _INDEX = "hf:", f"{WEIGHTS}.index.json"
_SETTINGS = (
    *(CONFIG, _INDEX, "generation_config.json", "preprocessor_config.json", "processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json", f"[0-9]_*/{CONFIG}"),
)
_PARAKEETS = ("parakeet_ctc", "parakeet_rnnt", "parakeet_tdt")
_SNAPSHOT = re.compile(r"models--(?P<repository>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})$")


class HubDetails(BaseModel):
    """What the manifest's `source` records of a model from the Hub."""

    revision: str | None = optional()
    """The commit on the Hub. A saved folder has none."""


@dataclass
class HubFolder:
    """The folder of a model, with its settings and its weights."""

    path: Path
    _weights: list[Path] = field(default_factory=list)

    @property
    def repository(self) -> str | None:
        """OWNER/NAME for a model in the cache, which has the name and the commit in its path."""
        found = _SNAPSHOT.search(self.path.as_posix())
        return found["repository"].replace("--", "/") if found else None

    @property
    def revision(self) -> str | None:
        return self.path.name if self.repository else None

    @property
    def name(self) -> str:
        """What messages call the model."""
        return f"{_PREFIX}{self.repository}" if self.repository else str(self.path)

    @property
    def details(self) -> HubDetails:
        return HubDetails(revision=self.revision)

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.settings(CONFIG)

    @property
    def is_parakeet(self) -> bool:
        return self.config.get("model_type") in _PARAKEETS

    @property
    def may_be_nemo(self) -> bool:
        """Whether a .nemo file would be the model: where the config names none, or a recogniser that we cannot read."""
        kind = str(self.config.get("model_type") or self.config.get("architecture") or "")
        return not self.is_parakeet and (not kind or re.search(r"asr|conformer-|parakeet", kind) is not None)

    @property
    def nemo_file(self) -> Path | None:
        """The .nemo file that is the model, if it is in the folder."""
        names = sorted(path.name for path in self.path.glob("*.nemo")) if self.may_be_nemo else []
        return self.path / self._only_nemo(names) if names else None

    def fetch_nemo_file(self) -> None:
        """Download the repository's .nemo file, if it has one."""
        from huggingface_hub import list_repo_files

        assert self.repository
        with _hub_errors_explained(self.repository, self.revision):
            files = list_repo_files(self.repository, revision=self.revision)
        if names := [name for name in files if name.endswith(".nemo") and "/" not in name]:
            self._fetch(Path(self._only_nemo(names)))

    def _only_nemo(self, names: list[str]) -> str:
        if len(names) == 1:
            return names[0]
        fetch = f"Fetch one with `hf download {self.repository} FILE`, and export the file."
        raise OnnxportError(
            f"{self.name} holds several models: {some_of(names)}.", fetch if self.repository else "Name one of them."
        )

    def feature_extractor(self) -> dict[str, Any]:
        """The settings of a speech model's features. Empty if the model was saved without its processor."""
        in_processor = self.settings("processor_config.json").get("feature_extractor")
        found = in_processor or self.settings("preprocessor_config.json")
        return found if isinstance(found, dict) else {}

    def settings(self, name: str) -> dict[str, Any]:
        """Read a JSON file of the model as a dict, which is empty if there is no such file."""
        content = self.read_json(name) if (self.path / name).exists() else {}
        if not isinstance(content, dict):
            raise OnnxportError(f"{self.path / name} holds no settings.", "Download or save the model again.")
        return content

    def read_json(self, name: str) -> Any:
        path = self.path / name
        require_content(path, "a JSON file")
        try:
            return json.loads(read_text(path))
        except (ValueError, RecursionError) as error:
            raise OnnxportError(f"{path} is not valid JSON: {error}.", "Download or save the model again.") from None

    def weights(self, subfolder: str = "") -> list[Path]:
        """Return the safetensors files, and download those that are still missing."""
        shards = {}
        if not subfolder and not (self.path / WEIGHTS).exists():
            shards = self.settings(_INDEX).get("weight_map", {})
        file_names = sorted({str(shard) for shard in shards.values()}) or [WEIGHTS]
        names = [Path(subfolder, name) for name in file_names]
        for name in names:
            if name.is_absolute() or ".." in name.parts or name.suffix != ".safetensors":
                raise OnnxportError(f"{self.name} lists {name} as its weights.", "Download or save the model again.")
            if not self._fetch(name) and not shards:
                raise OnnxportError(
                    f"{self.name} has no {name}. Pickled weights, such as pytorch_model.bin, are not loaded.",
                    "If you trust them, load the model in its library, save it with save_pretrained(FOLDER), "
                    "and export that folder.",
                )
            require_content(self.path / name, "a file of weights")
        self._weights += [self.path / name for name in names]
        return [self.path / name for name in names]

    def files(self) -> list[Path]:
        """The settings, and the weights that were asked for. Or else the .nemo file."""
        if self.nemo_file:
            return [self.nemo_file]
        settings = [path for pattern in _SETTINGS for path in sorted(self.path.glob(pattern))]
        return list(dict.fromkeys([*settings, *self._weights]))

    def _fetch(self, name: Path) -> bool:
        """Download a file of the model unless it is there already. Return False if the model has no such file."""
        if (self.path / name).exists():
            return True
        if not self.repository:
            return False
        return download_file(self.repository, self.path.name, name.as_posix(), self.path.parents[2])


def hub_folder(given: Any) -> HubFolder | None:
    """Return `given` as a `HubFolder` if it is a folder with a config.json, or a download of a .nemo file."""
    if not isinstance(given, Path):
        return None
    folder = HubFolder(given)
    return folder if (given / CONFIG).is_file() or (folder.repository and folder.nemo_file) else None


def is_hub_name(given: Any) -> bool:
    """Whether `given` starts with `hf:`, and is not the name of a local file."""
    return isinstance(given, str | Path) and str(given).startswith(_PREFIX) and not Path(given).exists()


def resolve(name: str | Path) -> Path:
    """Download the settings of `hf:OWNER/NAME[@REVISION]`, and return its folder in the cache."""
    repository, _, revision = Path(name).as_posix().removeprefix(_PREFIX).lstrip("/").partition("@")
    folder = HubFolder(download_settings(repository, revision or None, _SETTINGS))
    if folder.may_be_nemo and not folder.nemo_file:
        folder.fetch_nemo_file()
    if hub_folder(folder.path) is None:
        raise OnnxportError(
            f"{name} has no {CONFIG} and no .nemo file, so it is not a model that onnxport can take by name.",
            f"If it holds a model file, fetch that with `hf download {repository} FILE`, and export the file.",
        )
    return folder.path


def likely_hub_name(path: Path) -> str | None:
    """Return the `hf:` name that a missing path may stand for: `owner/name`, or the address of a model's page."""
    text = re.sub(r"^(https?:/+)?(huggingface\.co|hf\.co)/", "", path.as_posix())
    is_file = path.suffix.lower() in (".onnx", ".pt", ".pt2", ".pth", ".ckpt", ".nemo", ".py", ".safetensors", ".bin")
    return _PREFIX + text if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", text) and not is_file else None


_LOG_IN = "log in with: hf auth login (or set HF_TOKEN)"


def download_settings(repository: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Download the small files that match `patterns`, and return the folder of that revision in the cache."""
    from huggingface_hub import errors, hf_hub_download, snapshot_download

    log.info("Looking up hf:%s", repository)
    snapshot = partial(snapshot_download, repository, allow_patterns=[*patterns], tqdm_class=_progress(""))
    with _hub_errors_explained(repository, revision):
        try:
            return Path(str(snapshot(revision=revision)))
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__
            if not isinstance(cause, errors.HfHubHTTPError) or cause.response.status_code != 404:
                raise
        # A mirror may list a commit whose files it does not have. A download names the one that it has.
        first = hf_hub_download(repository, patterns[0], revision=revision, tqdm_class=_progress(""))
        return Path(str(snapshot(revision=Path(str(first)).parent.name)))


def download_file(repository: str, commit: str, name: str, cache: Path) -> bool:
    """Add one file to the folder of that commit. False if the model has no such file."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    with _hub_errors_explained(repository, commit):
        try:
            progress = _progress(f"Downloading {name}")
            hf_hub_download(repository, name, revision=commit, cache_dir=cache, tqdm_class=progress)
        except RemoteEntryNotFoundError:
            return False
    return True


def _progress(doing: str) -> Any:
    """A progress bar that draws nothing, and counts in our log."""
    from tqdm import tqdm

    class Counter(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"file": io.StringIO(), "disable": not doing})

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:
                log.info("%s", doing, extra={"count": f"{self.n / 1e6:.0f}/{self.total / 1e6:.0f} MB"})

    return Counter


@contextmanager
def _hub_errors_explained(repository: str, revision: str | None) -> Iterator[None]:
    """Turn huggingface_hub's errors into messages with a next step, and keep its telemetry off."""
    import httpx2
    from huggingface_hub import constants, errors

    name, page = f"hf:{repository}", f"{constants.ENDPOINT}/{repository}"
    telemetry = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    except errors.HFValidationError:
        raise OnnxportError(f"{name} is not the name of a model.", "Write it as hf:OWNER/NAME[@REVISION]") from None
    except errors.GatedRepoError:
        raise OnnxportError(f"{name} is gated.", f"Accept its terms at {page}, and {_LOG_IN}") from None
    except errors.RepositoryNotFoundError:
        raise OnnxportError(
            f"{name} does not exist, or is private.", f"Check the spelling. For a private model, {_LOG_IN}"
        ) from None
    except errors.RevisionNotFoundError:
        raise OnnxportError(
            f"{name} has no revision {revision!r}.", "Name a branch, a tag or a commit after the @, or leave it out."
        ) from None
    except (
        httpx2.HTTPError,
        errors.LocalEntryNotFoundError,
        errors.FileMetadataError,
        errors.OfflineModeIsEnabled,
    ) as error:
        raise _not_reached(name, error.__cause__ or error) from None
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = telemetry


def _not_reached(name: str, cause: BaseException) -> OnnxportError:
    from huggingface_hub import constants, errors

    if constants.is_offline_mode():
        return OnnxportError(
            f"{name} is not in the cache, and HF_HUB_OFFLINE is set.",
            "Unset it for one export, or name a folder that holds the model.",
        )
    if not isinstance(cause, errors.HfHubHTTPError):
        return OnnxportError(
            f"{name} is not in the cache, and {constants.ENDPOINT} cannot be reached: {cause}",
            "Check the network, HTTPS_PROXY and HF_ENDPOINT, or name a folder that holds the model.",
        )
    status = cause.response.status_code
    hints = {
        401: f"Check the name, and {_LOG_IN}",
        403: "Check the name, and that your token and your network may read this model.",
        404: "Check the spelling.",
    }
    return OnnxportError(
        f"{name} cannot be downloaded: {constants.ENDPOINT} answers {status} {cause.response.reason_phrase}.",
        hints.get(status, "Try again later, or name a folder that holds the model."),
    )
