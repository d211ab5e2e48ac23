"""The two applications with trained models: faces, and OCR against RapidOCR."""

import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from applications import build
from face_photos import photo_of, write_photos
from PIL import Image, ImageDraw, ImageFont
from rapidfuzz.distance import Levenshtein

import onnxport
from boards import ONNXRUNTIME
from onnxport.formats.bundle import read_manifest
from programs import make, new_program, run_c, with_onnxruntime
from rendered_text import page_of

pytestmark = pytest.mark.sweep
FACES = """[[application]]
out = "door"
{keys}
samples = "photos"
labels = "photos"

[[application.stage]]
source = "yunet_n_dynamic.onnx"
task = "detection"
shape = "{shape}"

[[application.stage]]
source = "mobilefacenet.onnx"
task = "embedding"
mean = 127.5
std = 128
{last}
"""
OCR = """[[application]]
out = "reader"
{keys}
samples = "pages"
labels = "pages"

[[application.stage]]
source = "PP-OCRv6_det_small.onnx"
task = "text-detection"
{first}

[[application.stage]]
source = "PP-OCRv6_rec_small.onnx"
task = "text-recognition"
"""
RK3568 = 'to = "rknn"\nchip = "rk3568"\nprecision = "int8"'


def build_faces(data, folder, keys, pattern="*/*.png", shape="320x320", last=""):
    for name in ("yunet_n_dynamic.onnx", "mobilefacenet.onnx"):
        shutil.copy(data / "models" / name, folder)
    write_photos(sorted((data / "faces").glob(pattern)), folder / "photos")
    (folder / "onnxport.toml").write_text(FACES.format(keys=keys, shape=shape, last=last))
    return build(folder)


def build_ocr(folder, keys, first=""):
    for model in Path(find_spec("rapidocr").origin).with_name("models").glob("PP-OCRv6_*_small.onnx"):
        shutil.copy(model, folder)
    (folder / "pages").mkdir()
    random = np.random.default_rng(0)
    for number, angle in enumerate((0, 3, -6)):
        pixels, texts = page_of(random, 320, 640, angle)
        Image.fromarray(pixels).save(folder / f"pages/{number}.png")
        (folder / f"pages/{number}.txt").write_text("\n".join(texts))
    (folder / "onnxport.toml").write_text(OCR.format(keys=keys, first=first))
    return build(folder)


def test_faces_in_int8_for_the_rk3568(data, tmp_path):
    row = build_faces(data, tmp_path, RK3568)
    assert (row.status, row.metric, row.accuracy >= 0.97) == ("passed", "rank1", True), row
    assert all(stage.cost.estimated_ms > 0 for stage in row.application.stages)
    write_photos(sorted((data / "faces").glob("person[01]*/[0-2].png")), tmp_path / "gallery")
    visitors = sorted((tmp_path / "photos").glob("*/[89].png"))
    with onnxport.load(tmp_path / "door", gallery=tmp_path / "gallery") as bundle:
        names = [(file.parent.name, bundle.run(file).identities) for file in visitors]
    assert {name for _, found in names[40:] for name in found} == {None}
    assert {name for person, found in names[:40] for name in found if name != person} <= {None}
    assert sum(person in found for person, found in names[:40]) >= 36


def test_one_stage_on_the_npu_and_one_in_onnxruntime(data, tmp_path):
    row = build_faces(data, tmp_path, 'to = "rknn"\nchip = "rk3568"', "person0[0-3]/[0-2].png", last='to = "onnx"')
    assert (row.status, row.to, row.accuracy) == ("passed", "rknn + onnx", 1), row
    folder = new_program(tmp_path / "door", "c")
    assert "The self-test passed." in make(folder, "selftest", flags="-O1")
    assert "{&rknn_network, &onnxruntime_network}" in (folder / "bundle.h").read_text()


def test_c_names_the_faces_that_run_names(data, tmp_path):
    assert build_faces(data, tmp_path, 'to = "onnx"', "person0*/[0-3].png", "640x1280").status == "passed"
    bundle, folder = tmp_path / "door", new_program(tmp_path / "door", "c", prefix="door")
    make(folder, "identify", with_onnxruntime(), flags="-O2")
    write_photos(sorted((data / "faces").glob("person0[0-4]/9.png")), tmp_path / "gallery")
    for file in sorted((tmp_path / "gallery").glob("*/9.png")):
        Image.open(file).save(folder / "new.ppm")
        run_c(folder, bundle, "people.bin", "--enrol", file.parent.name, "new.ppm", program="./identify")
    crowd = Image.new("RGB", (1280, 640), "grey")
    for number, file in enumerate(sorted((data / "faces").glob("*/[4-8].png"))):
        crowd.paste(Image.open(file).resize((48, 48)), (number % 20 * 64 + 8, number // 20 * 64 + 8))
    with onnxport.load(bundle, gallery=tmp_path / "gallery") as loaded:
        for picture, count in ((crowd, 200), (photo_of([], 0), 0)):
            picture.save(folder / "picture.ppm")
            printed = run_c(folder, bundle, "people.bin", "picture.ppm", program="./identify").stdout
            result = loaded.run(folder / "picture.ppm")
            names = re.findall(r"^  (\w+) \(-?\d\.\d\d\)$", printed, re.MULTILINE)
            assert names == [name or "unknown" for name in result.identities]
            assert (len(names), len(set(names))) == (count, 6 if count else 0)


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ocr")
    row = build_ocr(folder, 'to = "onnx"')
    assert (row.status, row.metric, row.accuracy <= 0.02) == ("passed", "cer", True), row
    return folder / "reader"


def both_readings(reader, files):
    """What RapidOCR reads in each file, and what the application does."""
    from rapidocr import RapidOCR

    reference = RapidOCR(params={"Global.use_cls": False})
    with onnxport.load(reader) as bundle:
        return [(" ".join(reference(file).txts or ()), bundle.run(file).subject().text) for file in files]


def test_ocr_reads_pages_as_rapidocr_does(reader):
    pairs = both_readings(reader, reader.parent.glob("pages/*.png"))
    assert sum(Levenshtein.distance(*pair) for pair in pairs) <= 0.02 * sum(len(pair[0]) for pair in pairs)


def test_ocr_reads_photographed_words_as_rapidocr_does(data, reader):
    """Several lie near the thresholds, so this takes the same scores and the same crops."""
    page = Image.new("RGB", (960, 736), "grey")
    for number, name in enumerate(sorted((data / "words").glob("*.jpg"))):
        word = Image.open(name)
        page.paste(word.resize((48 * word.width // word.height, 48)), (60 + 40 * number, 15 + 72 * number))
    page.save(reader.parent / "words.png")
    ((theirs, ours),) = both_readings(reader, [reader.parent / "words.png"])
    assert (len(theirs) > 50, Levenshtein.distance(theirs, ours) <= 0.02 * len(theirs)) == (True, True), (theirs, ours)


def test_c_reads_the_text_that_run_reads(reader):
    folder = new_program(reader, "c")
    assert "The self-test passed." in make(folder, "selftest", "run", with_onnxruntime(), flags="-O2")
    table = Image.new("RGB", (1280, 736), "white")
    for number in range(200):
        corner = 20 + number % 10 * 126, 8 + number // 10 * 36
        ImageDraw.Draw(table).text(corner, f"No{number}", "black", ImageFont.load_default(18))
    with onnxport.load(reader) as bundle:
        for picture, count in ((table, 200), (Image.new("RGB", (64, 64), "white"), 0)):
            picture.save(folder / "picture.ppm")
            printed = run_c(folder, reader, "picture.ppm").stdout.splitlines()
            texts = bundle.run(folder / "picture.ppm").texts
            assert ([line[2:] for line in printed[2::2]], len(texts)) == (texts, count)


def test_ocr_passes_on_a_board(board, reader):
    board.add_library(ONNXRUNTIME / "lib")
    result = onnxport.verify(reader, on=board.ssh, samples=reader.parent / "pages")
    assert (result.verdict, result.reason, result.step_samples) == ("passed", None, 4)


def test_faces_pass_on_a_board(board, data, tmp_path):
    assert build_faces(data, tmp_path, 'to = "onnx"', "person0[0-3]/[0-2].png").status == "passed"
    board.add_library(ONNXRUNTIME / "lib")
    result = onnxport.verify(tmp_path / "door", on=board.ssh, samples=tmp_path / "photos", labels=tmp_path / "photos")
    assert (result.verdict, result.reason, result.accuracy.bundle) == ("passed", None, 1)


def test_ocr_builds_with_both_networks_on_the_rk3588(tmp_path):
    row = build_ocr(tmp_path, 'to = "rknn"\nchip = "rk3588"', 'shape = "320x640"')
    assert (row.status, row.accuracy <= 0.02) == ("passed", True), row
    assert [stage.cost.cpu_operators for stage in read_manifest(tmp_path / "reader").application.stages] == [{}, {}]
