"""The report of a check on a board. It names samples and a host, so it goes into the bundle's private folder."""

import json
import re
from pathlib import Path

from onnxport.core.board import BoardResult
from onnxport.core.job import Job
from onnxport.core.manifest import Manifest
from onnxport.errors import OnnxportError
from onnxport.formats.bundle import (
    MANIFEST,
    application_around,
    is_bundle,
    private_folder,
    read_manifest,
    write_manifest,
)
from onnxport.formats.files import record_named
from onnxport.formats.publish import claim
from onnxport.publishing import beside, keep_to_owner
from onnxport.report.board import render_board_report


def keep_evidence(bundle: Path, manifest: Manifest, result: BoardResult, job: Job) -> None:
    """Write the page and the JSON, and set `result.report`. If that fails, it is a warning.

    The private manifest lists them, so the next export removes them with the rest of what was about this build.
    """
    application = application_around(bundle)
    private = private_folder(application or bundle)
    words = re.findall(r"[\w.]+", result.board.address.partition("://")[2].rpartition("@")[2])
    stem = "-".join(["board", *words, *([bundle.resolve().name] if application else [])])[:200]
    result.report = str(beside(bundle, private) / f"{stem}.html")
    contents = {
        f"{stem}.html": render_board_report(manifest, result),
        f"{stem}.json": json.dumps(result.model_dump(mode="json"), indent=2) + "\n",
    }
    try:
        with claim(private, "private") as destination:
            # A new one lists no `bundle_files`, so nothing takes it for the folder with the export's samples.
            empty = manifest.model_copy(update={"contents": "private", "files": {}})
            record = read_manifest(private) if is_bundle(private) else empty
            if foreign := [name for name in contents if (private / name).exists() and name not in record.files]:
                raise OnnxportError(f"{private / foreign[0]} is not from onnxport.")
            for name, text in contents.items():
                (destination.staging / name).write_text(text, encoding="utf-8")
            record.files = record.files | record_named(destination.staging, contents)
            write_manifest(destination.staging, record)
            private.mkdir(mode=0o700, exist_ok=True)
            for name in (MANIFEST, *contents):
                keep_to_owner(destination.staging / name)
                (destination.staging / name).replace(private / name)
    except (OnnxportError, OSError) as error:
        result.report = None
        job.warn(f"The report could not be written: {error.message if isinstance(error, OnnxportError) else error}")
