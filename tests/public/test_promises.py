"""What programs and stored files rely on. Additions are fine. Nothing that a release pinned may change or go."""

import json
import shutil
from pathlib import Path

import pytest

import onnxport
from onnxport.formats.bundle import read_manifest
from onnxport.routes import all_targets
from scripts import options_page, routes_page
from support import ROOT, cli
from tests.public.surface import surface

RELEASE = Path(__file__).with_name("f870309")
SECOND = RELEASE.with_name("9836164")
BUNDLES = [*sorted((RELEASE / "bundles").iterdir()), *sorted((SECOND / "bundles").iterdir())]
SQUARES = SECOND / "inputs/squares"
INPUTS = {
    "image": [RELEASE / "inputs/pictures/0.png", RELEASE / "inputs/pictures/1.png"],
    "points": [RELEASE / "inputs/cloud.bin"],
    "audio": [ROOT / "examples/digits.flac"],
}


def assert_holds(now, then, path=""):
    """`now` has every key of `then`, with the same value."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert key in now, f"{path}.{key}"
            assert_holds(now[key], value, f"{path}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), path
        for ours, theirs in zip(now, then, strict=True):
            assert_holds(ours, theirs, path)
    else:
        assert now == (pytest.approx(then, rel=2e-3, abs=1e-4) if isinstance(then, float) else then), path


@pytest.mark.parametrize("release", [RELEASE, SECOND], ids=lambda path: path.name)
def test_every_released_name_flag_and_key_remains(release):
    released = {line for line in (release / "surface.txt").read_text().splitlines() if not line.startswith("#")}
    assert len(released) > 400
    assert released - set(surface()) == set()


def test_the_table_of_routes_is_current_and_complete():
    assert routes_page.page() == routes_page.PAGE.read_text(encoding="utf-8")
    assert all(target.checked_in for target in all_targets())


def test_the_options_page_is_current():
    assert options_page.page() == options_page.PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "path",
    [*sorted(RELEASE.glob("manifests/*.json")), *(bundle / "onnxport.json" for bundle in BUNDLES)],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_stored_manifest_opens_whole(tmp_path, path):
    (tmp_path / "onnxport.json").write_bytes(path.read_bytes())
    assert read_manifest(tmp_path).model_dump(mode="json") == json.loads(path.read_text())


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.name)
def test_a_stored_bundle_verifies(bundle):
    assert onnxport.inspect(bundle)["changed"] == []
    assert onnxport.verify(bundle).verdict == ("passed" if (bundle / "samples.json").exists() else "unchecked")


@pytest.mark.parametrize("bundle", BUNDLES, ids=lambda path: path.name)
def test_a_stored_bundle_gives_the_answers_that_it_gave(bundle, tmp_path):
    release, pictures = bundle.parent.parent, [SQUARES / "images/0.png", SQUARES / "images/1.png"]
    inputs = pictures if release == SECOND else INPUTS[read_manifest(bundle).inputs[0].kind]
    done = cli("run", bundle, *inputs, "--json", "--raw", "-o", "results", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    then, now = json.loads((release / f"answers/{bundle.name}.json").read_text()), json.loads(done.stdout)
    for ours, theirs in zip(now["results"], then["results"], strict=True):
        del ours["files"][len(theirs["files"]) :]  # Further files, such as subtitles, come after those of a release.
    assert_holds(now, {key: then[key] for key in ("file", "results")})
    assert len(now["warnings"]) == len(then["warnings"])
    assert now["runtime"].split()[0] == then["runtime"].split()[0]


def test_a_stored_int8_bundle_is_evaluated_from_the_samples_inside_it():
    result = onnxport.evaluate(
        SECOND / "bundles/detector-rknn-int8", samples=SQUARES / "images", labels=SQUARES / "labels"
    )
    assert (result.precision, result.value) == ("int8", pytest.approx(1, abs=0.01))


@pytest.mark.parametrize("name", ["top-k", "top-k-openvino"])
def test_a_stored_detector_agrees_with_its_source(name):
    result = onnxport.verify(SECOND / "inputs/top_k.onnx", SECOND / "bundles" / name, samples=SQUARES / "images")
    assert result.verdict == "passed", result.reason


def test_a_stored_recipe_writes_files_with_the_same_inputs_and_outputs(tmp_path):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    done = cli("build", "--force", "--json", cwd=tmp_path)
    rows = json.loads(done.stdout)["exports"]
    assert [row["status"] for row in rows] == ["passed"] * 3
    for row in rows:
        now, then = (json.loads((folder / row["out"] / "onnxport.json").read_text()) for folder in (tmp_path, RELEASE))
        private = json.loads((tmp_path / f"{row['out']}.private/onnxport.json").read_text())
        assert_holds(now, {key: then[key] for key in ("inputs", "outputs", "companions")})
        assert_holds(private, {key: then[key] for key in ("options", "source")})
        assert now["target"].keys() >= then["target"].keys()
        assert now["files"].keys() >= then["files"].keys() - {"rknn.log"}
        assert now["files"].keys() | private["files"].keys() >= then["files"].keys()
