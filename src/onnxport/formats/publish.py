"""Putting a bundle in place, whole or not at all, without touching anything that is not ours."""

import ctypes
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from onnxport.core.manifest import Contents, Manifest
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import MANIFEST, application_around, is_bundle, read_manifest
from onnxport.formats.files import exclusive, paths_in

_WORK = ".onnxport"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NAMES: dict[Contents, str] = {"bundle": "bundle", "pack": "pack", "private": "private folder"}


@dataclass(frozen=True)
class Destination:
    """An output folder that this process has to itself, with room to work on the same file system."""

    folder: Path
    work: Path

    @property
    def staging(self) -> Path:
        return self.work / "new"

    @property
    def scratch(self) -> Path:
        return self.work / "scratch"

    @property
    def failed(self) -> Path:
        return self.folder.with_name(self.folder.name + ".failed")

    def refuse_overwriting(self) -> None:
        """Raise if a staged file has the name of one of the user's own."""
        if names := sorted(_list_contents(self.folder)[1] & set(os.listdir(self.staging))):
            path = self.folder / names[0]
            what = "holds files that are" if path.is_dir() else "is"
            raise OnnxportError(
                f"{path} {what} not part of the earlier bundle, and would be overwritten.",
                "Move it away, or export into a new folder.",
            )

    def publish(self) -> None:
        """Make the staging folder the bundle."""
        self.refuse_overwriting()
        ours, theirs = _list_contents(self.folder)
        if not self.folder.exists():
            self.staging.rename(self.folder)
        elif theirs or self.work.parent == self.folder or not _exchange(self.staging, self.folder):
            self._swap_files(ours)

    def _swap_files(self, earlier: set[str]) -> None:
        """Replace the `earlier` files by the staged ones, one by one, in a way that `clear` can undo."""
        # The manifest leaves first and arrives last, so a mixture never looks like a bundle.
        arriving = sorted(os.listdir(self.staging), key=lambda name: name == MANIFEST)
        kept = self.work / "old"
        kept.mkdir()
        for name in sorted(earlier, key=lambda name: name != MANIFEST):
            (self.folder / name).rename(kept / name)
        (self.work / "arriving").write_text("\n".join(arriving), encoding="utf-8")
        for name in arriving:
            (self.staging / name).rename(self.folder / name)

    def clear(self) -> None:
        """Undo a swap that was cut short, then empty the working folder."""
        kept, journal = self.work / "old", self.work / "arriving"
        if kept.is_dir() and (self.staging / MANIFEST).exists():
            if journal.exists():
                for name in journal.read_text(encoding="utf-8").splitlines():
                    if not (self.staging / name).exists():
                        _remove(self.folder / name)
                journal.unlink()
            self.folder.mkdir(exist_ok=True)
            for name in sorted(os.listdir(kept), key=lambda name: name == MANIFEST):
                (kept / name).rename(self.folder / name)
        journal.unlink(missing_ok=True)
        for folder in (kept, self.staging, self.scratch):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def claim(out: Path, contents: Contents = "bundle") -> Iterator[Destination]:
    """Lock `out`, which must be new, empty or an earlier folder with such `contents`, and clean up afterwards."""
    folder = out.resolve()
    if folder.exists() and not folder.is_dir():
        raise OnnxportError(f"{out} is a file.", _what_to_give(contents))
    if application := application_around(folder):
        raise OnnxportError(f"{out} is a stage of the application {application}.", _what_to_give(contents))
    made = [parent for parent in folder.parents if not parent.exists()]
    folder.parent.mkdir(parents=True, exist_ok=True)
    # A mount point cannot be renamed, and the working directory must not be.
    stays = folder.exists() and (
        os.path.ismount(folder) or folder == Path.cwd() or not os.access(folder.parent, os.W_OK)
    )
    beside, inside = _places_to_work(folder)
    work = inside if inside.exists() or (stays and not beside.exists()) else beside
    destination = Destination(folder, work)
    try:
        with exclusive(work, str(out)):
            destination.clear()
            if any(_list_contents(folder)) and not (is_bundle(folder) and read_manifest(folder).contents == contents):
                raise OnnxportError(
                    f"{out} holds other files and is not a {_NAMES[contents]}.", _what_to_give(contents)
                )
            try:
                with suppress(OSError):  # Some file systems have no permissions.
                    work.chmod(0o700)  # Samples pass through it.
                destination.staging.mkdir()
                destination.scratch.mkdir()
                yield destination
            finally:
                destination.clear()
    finally:
        with suppress(OSError):
            for parent in made:
                parent.rmdir()


def _what_to_give(contents: Contents) -> str:
    if contents == "private":
        return "onnxport writes data from your samples there. Rename it, or give -o another folder."
    return f"-o takes a new folder, an empty one or an earlier {contents}."


def clear_leftovers(out: Path, contents: Contents = "bundle") -> None:
    """Remove what a killed export left, without starting another."""
    if any(work.exists() for work in _places_to_work(out.resolve())):
        with claim(out, contents):
            pass


def write_together(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Write files by their paths in `folder`. None takes its place until all are complete."""
    parents = {parent for name in contents for parent in (folder / name).parents}
    made = sorted((parent for parent in parents if not parent.exists()), key=lambda path: len(path.parts))
    try:
        for parent in made:
            parent.mkdir(exist_ok=True)
        work = folder / f"{_WORK}-files"
        with exclusive(work, str(folder)):
            drafts = {name: work / "drafts" / str(number) for number, name in enumerate(contents)}
            try:
                (work / "drafts").mkdir(exist_ok=True)
                for name, draft in drafts.items():
                    draft.write_bytes(contents[name])
                for name, draft in drafts.items():
                    draft.replace(folder / name)
            finally:
                shutil.rmtree(work / "drafts", ignore_errors=True)
    except BaseException:
        for parent in reversed(made):
            with suppress(OSError):
                parent.rmdir()
        raise


def refuse_overlap(out: Path, sources: Iterable[Path]) -> None:
    """Raise an error if the output folder holds one of the source files."""
    folder = out.resolve()
    for path in sources:
        if path.resolve().is_relative_to(folder) or path.absolute().parent.resolve().is_relative_to(folder):
            raise OnnxportError(
                f"The output folder {out} holds the source, {path}.",
                "Choose another folder with -o: onnxport never writes over its source.",
            )


def discard_failure(folder: Path) -> None:
    """Delete the report of a failed export, if that is what the folder holds."""
    _discard(folder, lambda manifest: manifest.verdict == "failed")


def discard_private(folder: Path) -> None:
    """Delete the private files of an export, if that is what the folder holds."""
    _discard(folder, lambda manifest: manifest.contents == "private")


def _discard(folder: Path, is_stale: Callable[[Manifest], bool]) -> None:
    """Delete what the folder's manifest lists, and the folder if nothing else is in it."""
    with suppress(OnnxportError, OSError):
        if is_bundle(folder) and is_stale(read_manifest(folder)):
            for name in sorted(_list_contents(folder)[0], key=lambda name: name == MANIFEST):
                _remove(folder / name)
            folder.rmdir()


def _places_to_work(folder: Path) -> tuple[Path, Path]:
    """Return the two possible working folders: beside the output folder, and inside it."""
    return folder.with_name(f".{folder.name}{_WORK}"), folder / _WORK


def _list_contents(folder: Path) -> tuple[set[str], set[str]]:
    """Return two sets of the names in `folder`: those of its bundle, and all others.

    The folder of an application's stage belongs to the bundle only while it holds nothing else.
    """
    present = set(os.listdir(folder)) - {_WORK} if folder.exists() else set()
    listed = {MANIFEST, *read_manifest(folder).files} if is_bundle(folder) else set()
    ours = {name for name in present & listed if not (folder / name).is_dir()}
    for stage in present & {name.partition("/")[0] for name in listed if "/" in name}:
        path = folder / stage
        if path.is_dir() and not path.is_symlink() and listed.issuperset(f"{stage}/{name}" for name in paths_in(path)):
            ours.add(stage)
    return ours, present - ours


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if rename is None:
        return False
    shutil.copymode(second, first)
    return bool(rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
