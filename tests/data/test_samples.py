import numpy as np
import pytest
from PIL import Image

from onnxport import OnnxportError
from onnxport.core.job import Job
from onnxport.data.generated import generate_samples
from onnxport.data.image import read_image
from onnxport.data.tensor import TensorReader
from onnxport.options.general import DataOptions
from onnxport.processing import Resize, apply_steps
from onnxport.program.images import as_image
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
TENSOR = Input(name="x", shape=[1, 3, 6, 8], dtype="float32")
IMAGE = as_image(TENSOR, [10, 20, 30], [50], "bgr")
FED = ((PIXELS[..., ::-1] - np.array([10, 20, 30])) / 50).transpose(2, 0, 1)[None]


def fed(path, *ports):
    job = Job(path.parent, DataOptions(samples=[path]))
    return [[*feed_for(ports, sample.values).values()] for sample in TensorReader(ports, job).given()]


@pytest.mark.parametrize("name", ["a.png", "a.BMP", "ä b.webp"])
def test_an_image_goes_through_the_processing_steps(tmp_path, name):
    Image.fromarray(PIXELS).save(tmp_path / name, lossless=True)
    np.testing.assert_allclose(fed(tmp_path / name, IMAGE)[0][0], FED, rtol=1e-6)


@pytest.mark.parametrize(
    "array",
    [FED, FED[0], FED.transpose(0, 2, 3, 1), PIXELS[..., ::-1], PIXELS[..., ::-1].astype(np.float32)],
    ids=["float64", "no batch", "channels last", "uint8 pixels", "float pixels"],
)
def test_an_array_is_the_networks_input_unless_it_holds_pixels(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_allclose(fed(tmp_path / "a.npy", IMAGE)[0][0], FED, rtol=1e-6)


def test_a_stack_is_several_samples(tmp_path):
    np.save(tmp_path / "a.npy", np.concatenate([FED, -FED]))
    np.testing.assert_allclose(fed(tmp_path / "a.npy", TENSOR), [[FED], [-FED]], rtol=1e-6)


def test_unusual_images_read_as_a_viewer_shows_them(tmp_path):
    picture, grey = Image.fromarray(PIXELS), PIXELS[..., 0]
    rotated = Image.Exif()
    rotated[0x0112] = 6
    picture.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "exif.png", exif=rotated)
    picture.convert("RGBA").save(tmp_path / "rgba.png")
    picture.quantize(256).save(tmp_path / "palette.png", transparency=bytes([128] * 48))
    for name in ("exif", "rgba", "palette"):
        np.testing.assert_array_equal(read_image(tmp_path / f"{name}.png"), PIXELS)
    Image.fromarray(grey).save(tmp_path / "grey.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name in ("grey", "deep"):
        np.testing.assert_array_equal(read_image(tmp_path / f"{name}.png"), np.dstack([grey] * 3))
    Image.new("RGB", (8, 8), (200, 100, 50)).convert("CMYK").save(tmp_path / "cmyk.jpg", quality=100)
    np.testing.assert_allclose(read_image(tmp_path / "cmyk.jpg")[0, 0], (200, 100, 50), atol=2)


def test_resize_is_pytorchs_bilinear():
    import torch

    pixels = PIXELS[None].astype(np.float32)
    expected = torch.nn.functional.interpolate(torch.tensor(pixels).permute(0, 3, 1, 2), (11, 5), mode="bilinear")
    np.testing.assert_allclose(Resize(height=11, width=5).apply(pixels), expected.permute(0, 2, 3, 1), atol=1e-3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_file_names_one_path_or_one_per_input(tmp_path, encoding):
    (tmp_path / "sub").mkdir()
    for name, value in (("sub/a b", 1), ("c", 2)):
        np.save(tmp_path / f"{name}.npy", [value])
    a, b = (Input(name=name, shape=[1], dtype="int64") for name in "ab")
    (tmp_path / "one.txt").write_bytes("# note\r\n\r\nsub\\a b.npy \r\nc.npy".encode(encoding))
    (tmp_path / "two.txt").write_bytes('"sub/a b.npy" c.npy\n'.encode(encoding))
    np.testing.assert_equal(fed(tmp_path / "one.txt", a), [[[1]], [[2]]])
    np.testing.assert_equal(fed(tmp_path / "two.txt", a, b), [[[1], [2]]])


def test_files_of_one_name_are_told_apart_and_no_picture_is_kept(tmp_path):
    for folder, pixels in (("a", PIXELS), ("b", PIXELS[::-1])):
        (tmp_path / folder).mkdir()
        Image.fromarray(pixels).save(tmp_path / folder / "0.png")
    samples = TensorReader([IMAGE], Job(tmp_path, DataOptions(samples=[tmp_path]))).given()
    assert [sample.name for sample in samples] == ["a/0.png", "b/0.png"]
    np.testing.assert_array_equal(samples[1].values["x"][0], PIXELS[::-1])
    assert samples[1].values["x"] is not samples[1].values["x"]


def test_stray_files_in_a_folder_are_named_unless_they_are_labels(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "a.png")
    for stray in ("b.zip", "._a.png", "a.txt", "labels.csv", "instances.json", "data.yaml"):
        (tmp_path / stray).write_text("x")
    job = Job(tmp_path, DataOptions(samples=[tmp_path]))
    assert [sample.name for sample in TensorReader([IMAGE], job).given()] == ["a.png"]
    assert job.warnings == ["These files were skipped, because this model does not take their file type: b.zip."]


@pytest.mark.parametrize(
    ("name", "write", "cause"),
    [
        ("a.npy", lambda path: np.save(path, np.zeros(5)), r"shape \[5\].*takes \[1, 2\]"),
        ("a.npy", lambda path: np.save(path, np.array([[0.5, 1]])), "do not fit"),
        ("a.npy", lambda path: np.save(path, np.array([{}])), "Pickled objects are never loaded"),
        ("a.npz", lambda path: np.savez(path, p=[1], q=[2]), "holds p, q.*inputs are x"),
        ("a.png", lambda path: Image.fromarray(PIXELS).save(path), "is an image"),
        ("a.png", lambda path: path.write_text("no"), "cannot be read as an image"),
        ("a.txt", lambda path: path.write_text("\ngone.npy"), "line 2"),
        ("folder", lambda path: path.mkdir(), "holds no samples"),
    ],
)
def test_a_sample_that_does_not_fit_is_explained(tmp_path, name, write, cause):
    write(tmp_path / name)
    with pytest.raises(OnnxportError, match=cause):
        fed(tmp_path / name, Input(name="x", shape=[1, 2], dtype="int64"))


def test_generated_inputs_are_seeded_signed_in_range_and_zero():
    first, second = ({s.name: s.values["x"] for s in generate_samples([IMAGE], {})} for _ in range(2))
    np.testing.assert_equal(first, second)
    tensors = {name.removeprefix("generated: "): apply_steps(IMAGE.preprocess, x) for name, x in first.items()}
    assert tensors["signed values"].min() < -1
    assert not tensors["zeros"].any()
    assert first["generated: typical input 1"].dtype == np.uint8
