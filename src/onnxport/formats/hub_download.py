"""Downloads from the Hugging Face Hub, through huggingface_hub with its cache, token and offline settings."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from onnxport.core.progress import log
from onnxport.errors import OnnxportError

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
    except (httpx2.HTTPError, errors.LocalEntryNotFoundError, errors.FileMetadataError) as error:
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
