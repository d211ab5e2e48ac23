"""Picture formats, and the warnings about pictures and their normalisation."""

import struct
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
from PIL import EpsImagePlugin, Image, ImageOps

import onnxport
from onnxport import OnnxportError
from onnxport.data.cache import TensorCache
from onnxport.data.image import image_suffixes, read_image
from onnxport.processing.image import resize
from support import EXAMPLE, FUZZ, save, weights

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
GREY = PIXELS[..., 0]
LOSSLESS = [".tif", ".tiff", ".ppm", ".tga", ".gif", ".jp2", ".pcx", ".sgi", ".qoi"]


def read(path):
    warnings = []
    return read_image(path, warnings.append), " ".join(warnings)


def export(out, model=EXAMPLE, **options):
    return onnxport.export(model, to="onnx", out=out, **options)


@pytest.mark.parametrize("suffix", LOSSLESS)
def test_what_pillow_reads_is_a_picture(tmp_path, suffix):
    Image.fromarray(PIXELS).save(tmp_path / f"a{suffix}")
    pixels, warnings = read(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(pixels, PIXELS)
    assert (suffix in image_suffixes(), warnings) == (True, "")


@pytest.mark.parametrize("values", [GREY.astype("u2") * 257, GREY.astype("f") / 255, GREY.astype("f")])
def test_a_deep_tiff_is_scaled(tmp_path, values):
    Image.fromarray(values).save(tmp_path / "a.tif")
    pixels, warnings = read(tmp_path / "a.tif")
    assert ((pixels == GREY[..., None]).all(), warnings) == (True, "")


def test_only_the_first_page_is_read_and_that_is_said(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.tif", save_all=True, append_images=[Image.fromarray(~PIXELS)])
    pixels, warnings = read(tmp_path / "a.tif")
    assert ((pixels == PIXELS).all(), "only the first" in warnings) == (True, True)


def test_eps_is_refused_by_name_whatever_the_file_is_called(tmp_path, monkeypatch):
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *arguments: pytest.fail("Ghostscript was started"))
    Image.fromarray(PIXELS).save(tmp_path / "a.png", "EPS")
    with pytest.raises(OnnxportError, match="is an EPS file"):
        read(tmp_path / "a.png")
    assert ".eps" not in image_suffixes()


def test_twelve_bits_in_sixteen_get_a_warning(tmp_path, out):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    rows = b"".join(b"\0" + row.tobytes() for row in (PIXELS.astype("u2") * 16).astype(">u2"))
    chunks = (b"IHDR" + struct.pack(">2I5B", 8, 6, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND")
    (tmp_path / "colour.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    Image.fromarray(GREY.astype("u2") * 16).save(tmp_path / "grey.tif")
    Image.fromarray(GREY // 16).save(tmp_path / "night.png")
    result = export(out, mean=127.5, std=128, samples=tmp_path)
    assert [each.split()[0] for each in result.warnings if "almost black" in each] == ["colour.png", "grey.tif"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", LOSSLESS[1:])
def test_a_damaged_picture_raises_only_our_error(tmp_path, suffix):
    Image.fromarray(PIXELS).save(path := tmp_path / f"a{suffix}")
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(20 * FUZZ):
        path.write_bytes(whole[: random.integers(1, len(whole))])
        try:
            read(path)
        except OnnxportError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("mean", "std", "remedy"),
    [
        ("127.5", "0.0078125", "--std 128"),
        (None, "0.003921569", "--std 255"),
        ("0.485,0.456,0.406", "58.4,57.1,57.4", "--mean 123.675,116.28,103.53"),
        ("127.5", "0.5", "--std 127.5"),
    ],
)
def test_a_mean_or_std_on_the_wrong_scale_gets_the_right_value(out, mean, std, remedy):
    options = {"mean": mean, "std": std, "channel_order": "rgb", "verify": False}
    wrong = export(out, **options)
    assert (wrong.verdict, wrong.reason.endswith(f"give {remedy}")) == ("inconclusive", True)
    flag, value = remedy.split()
    assert export(out, **options | {flag[2:]: value}).verdict == "unchecked"


def test_a_cut_that_looks_into_the_model_does_not_miss_the_mean(tmp_path, out):
    text = """g (float[1,3,6,8] x) => (float[1,?] y) {
        c = Conv(x, w)  f = com.microsoft.Gelu(c)  y = Flatten(f) }"""
    path = save(tmp_path / "m.onnx", text, w=weights(2, 3, 1, 1))
    model = onnx.load(path)
    model.opset_import.add(domain="com.microsoft", version=1)
    onnx.save(model, path)
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    options = {"samples": tmp_path / "a.png", "outputs": "f", "channel_order": "rgb"}
    result = export(out, path, mean=127.5, std=128, **options)
    assert (result.verdict, [each for each in result.warnings if "--mean" in each]) == ("passed", [])


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("suffix", "mode"), [(".jpg", "RGB"), (".png", "RGB"), (".png", "RGBA"), (".png", "P"), (".tif", "RGB")]
)
def test_strips_give_the_pixels_that_pillow_gives(tmp_path, monkeypatch, suffix, mode, orientation):
    monkeypatch.setattr("onnxport.data.image._STRIP_PIXELS", 32)
    exif = Image.Exif()
    exif[0x112] = orientation
    Image.fromarray(PIXELS).convert(mode).save(path := tmp_path / f"a{suffix}", exif=exif)
    with Image.open(path) as stored:
        expected = np.asarray(ImageOps.exif_transpose(stored).convert("RGB"))
    np.testing.assert_array_equal(read_image(path), expected)
    np.testing.assert_array_equal(resize(read_image(path)[None], 4, 5), resize(expected[None], 4, 5))


def test_a_turned_picture_comes_back_from_the_cache(tmp_path):
    turned = np.rot90(np.random.default_rng(0).integers(0, 256, (1200, 1300, 3), np.uint8))
    np.testing.assert_array_equal(TensorCache(tmp_path).keep({"x": turned})["x"], turned)


def test_a_picture_past_the_limit_is_refused_before_it_is_decoded(tmp_path):
    before = Image.MAX_IMAGE_PIXELS
    (tmp_path / "a.ppm").write_bytes(b"P6 25000 20001 255 ")
    with pytest.raises(OnnxportError, match=r"a\.ppm has more than 500 million pixels"):
        read_image(tmp_path / "a.ppm")
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak from /proc")
@pytest.mark.parametrize(("name", "mode"), [("a.png", "1"), ("a.jpg", "RGB")])
def test_a_large_picture_needs_little_more_than_its_pixels(tmp_path, name, mode):
    Image.new(mode, (6000, 6000)).save(tmp_path / name)
    script = """
import pathlib, sys
from onnxport.data.image import read_image
def peak():
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
before = peak()
read_image(pathlib.Path(sys.argv[1]))
print(peak() - before)"""
    grown = int(subprocess.check_output([sys.executable, "-c", script, tmp_path / name]))
    assert grown < 5 * 6000 * 6000
