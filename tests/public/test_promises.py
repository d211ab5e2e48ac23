"""What programs and stored files rely on. Additions are fine. Nothing that is pinned here may change or go."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxport
from onnxport.formats.bundle import read_manifest
from scripts import options_page, public_surface

FORMAT_1 = Path(__file__).with_name("format1")


def test_the_api_the_flags_and_the_schemas():
    assert public_surface.surface() == json.loads(public_surface.PINNED.read_text())


def test_the_options_page_is_current():
    assert options_page.page() == options_page.PAGE.read_text(encoding="utf-8")


def test_a_stored_bundle_still_verifies_and_runs():
    folder = FORMAT_1 / "bundle"
    assert onnxport.inspect(folder)["changed"] == []
    assert onnxport.verify(folder).verdict == "passed"
    with onnxport.load(folder) as bundle:
        embedding = bundle.run(np.full((40, 40, 3), 200, np.uint8)).outputs["embedding"]
    assert np.linalg.norm(embedding) == pytest.approx(1)


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("*.json")), ids=lambda path: path.stem)
def test_a_stored_manifest_opens_whole(tmp_path, path):
    (tmp_path / "onnxport.json").write_bytes(path.read_bytes())
    assert read_manifest(tmp_path).model_dump(mode="json") == json.loads(path.read_text())
