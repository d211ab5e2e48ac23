"""The end of an export: the bundle, and beside it the private folder with all that comes from samples and labels."""

import errno
import shutil
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from onnxport.core.manifest import Exported, Manifest
from onnxport.core.private import PrivateText, without_private
from onnxport.core.running import SampleResult
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import REPORT, private_folder, write_manifest
from onnxport.formats.files import paths_in, record_files, record_named
from onnxport.formats.publish import Destination, claim, clear_leftovers, discard_private
from onnxport.report.html import render_report

_NO_PERMISSION = (errno.EACCES, errno.EPERM, errno.EROFS)


@contextmanager
def claim_private(bundle: Destination) -> Iterator[Destination | None]:
    """Lock the bundle's private folder. None where it cannot be made, as in a folder that is read-only."""
    with ExitStack() as stack:
        try:
            private = stack.enter_context(claim(private_folder(bundle.folder), "private"))
        except OSError as error:
            if error.errno not in _NO_PERMISSION:
                raise
            private = None
        yield private


def publish_whole(manifest: Manifest, results: Sequence[SampleResult], bundle: Destination) -> None:
    """Publish an export that had no samples or labels, and remove the private folder of an earlier one."""
    _add_report_and_manifest(bundle.staging, manifest, results)
    bundle.publish()
    remove_private(bundle.folder)


def publish_apart(
    manifest: Manifest,
    results: Sequence[SampleResult],
    text: PrivateText,
    public_files: Collection[str],
    bundle: Destination,
    private: Destination | None,
) -> None:
    """Publish an export that had samples or labels. Of the staged files, only `public_files` stay in the bundle.

    The private folder gets the other files, the illustrated report and the whole manifest. `manifest` keeps its
    details, and lists the bundle's files afterwards.
    """
    others = {name: record for name, record in manifest.files.items() if name not in public_files}
    manifest.files = {name: record for name, record in manifest.files.items() if name in public_files}
    if private is None:
        lost = ", ".join(["The illustrated report", *others])
        manifest.warnings.append(
            f"{lost} could not be kept, because {private_folder(bundle.folder).name} cannot be written. "
            "To keep the private files, make that an empty folder that you can write to, or export into a subfolder."
        )
    for name in others:
        if private:
            shutil.move(bundle.staging / name, private.staging / name)
        else:
            (bundle.staging / name).unlink()
    public = without_private(manifest, text)
    public.advice = advice_without(others, public.advice)
    _add_report_and_manifest(bundle.staging, public, ())
    manifest.files = public.files
    if private is None:
        bundle.publish()
        return

    record = manifest.model_copy(update={"contents": "private"})
    (private.staging / REPORT).write_text(render_report(record, results), encoding="utf-8")
    record.files = others | record_named(private.staging, (n for n in paths_in(private.staging) if n not in others))
    record.bundle_files = public.files
    write_manifest(private.staging, record)
    keep_to_owner(private.staging, *private.staging.iterdir())
    private.refuse_overwriting()  # Before the bundle goes out, so that neither folder changes without the other.
    bundle.publish()
    keep_to_owner(private.folder)
    private.publish()


def publish_failure(
    manifest: Manifest, bundle: Destination, out: Path, publish: Callable[[Destination, Destination | None], None]
) -> Exported:
    """Claim the folders for the report of a failure, and let `publish` fill them. If that fails, it is a warning."""
    private_path = None
    try:
        with claim(bundle.failed) as destination, ExitStack() as stack:
            private = None
            if manifest.source.data:
                with suppress(OnnxportError):  # The report is still worth having, and says what it lacks.
                    private = stack.enter_context(claim_private(destination))
            publish(destination, private)
            private_path = beside(out, private_folder(bundle.failed)) if private else None
    except (OnnxportError, OSError) as error:
        manifest.warnings.append(f"The report could not be written: {error}")
    return Exported(**dict(manifest), path=beside(out, bundle.failed), private_path=private_path)


def beside(out: Path, folder: Path) -> Path:
    """Return `folder`, spelt the way that the user spelt `out` if that leads to it."""
    short = out.parent / folder.name
    return short if short.resolve() == folder else folder


def advice_without(files: Collection[str], advice: Sequence[str]) -> list[str]:
    """Return the advice, apart from that which is about one of these files."""
    return [line for line in advice if not line.startswith(tuple(files))]


def remove_private(bundle: Path) -> None:
    """Delete what an earlier export put into the private folder of `bundle`. The user's own files stay."""
    with suppress(OnnxportError, OSError):
        clear_leftovers(private_folder(bundle), "private")
    discard_private(private_folder(bundle))


def keep_to_owner(*paths: Path) -> None:
    for path in paths:
        with suppress(OSError):  # A folder may not exist yet, and some file systems have no permissions.
            path.chmod(0o700 if path.is_dir() else 0o600)


def _add_report_and_manifest(folder: Path, manifest: Manifest, results: Sequence[SampleResult]) -> None:
    (folder / REPORT).write_text(render_report(manifest, results), encoding="utf-8")
    manifest.files |= record_files([folder / REPORT])
    write_manifest(folder, manifest)
