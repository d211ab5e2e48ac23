"""The device is stock onnxruntime or Rockchip's simulator, fed by hand as an application would feed it."""

import json
import random
import shutil
from contextlib import suppress

import numpy as np
import onnx
import pytest

import onnxport
from examples.make_lidar import random_backbone, save_checkpoint
from onnxport import OnnxportError
from onnxport.core.job import temporary_job
from onnxport.targets.rknn.toolkit import Toolkit
from support import EXAMPLE, FUZZ, ROOT, cli, run_onnx, save, weights

MEAN, STD = np.array([123.7, 116.3, 103.5]), np.array([58.4, 57.1, 57.4])
FACE = {"mean": MEAN, "std": STD, "cut_l2_norm": True, "save_samples": True}
TARGETS = {
    "onnx": {"to": "onnx"},
    "baked": {"to": "onnx", "bake_normalization": True},
    "kneron": {"to": "kneron", "chip": "kl720", "bake_normalization": True},
    "rknn": {"to": "rknn", "chip": "rk3588"},
    "int8": {"to": "onnx", "precision": "int8", "min_agreement": 0.98},
}


@pytest.fixture(scope="module")
def bundles(tmp_path_factory, faces):
    folder = tmp_path_factory.mktemp("bundles")

    def bundle(kind):
        if not (folder / kind).exists():
            result = onnxport.export(EXAMPLE, out=folder / kind, samples=faces, **FACE, **TARGETS[kind])
            assert result.verdict == "passed", result.reason
        return folder / kind

    return bundle


def unit(features):
    return features / np.linalg.norm(features, axis=1, keepdims=True)


def normalised(nchw):
    return (nchw - MEAN[:, None, None]) / STD[:, None, None]


def pixels(nchw):
    return nchw * STD[:, None, None] + MEAN[:, None, None]


def same(x):
    return x


def on_device(bundle, folder, feed=same, read=unit, run=None):
    folder.mkdir(exist_ok=True)
    inputs = sorted(bundle.glob("sample*.input0.npy"))
    assert len(inputs) >= 2
    for path in inputs:
        fed = feed(np.load(path))
        (raw,) = run(fed) if run else run_onnx(bundle / "model.onnx", fed.astype(np.float32))
        np.save(folder / path.name.replace("input", "output"), read(raw))
    return onnxport.verify(bundle, device_outputs=folder)


def test_inputs_are_stored_as_the_device_takes_them(bundles):
    rknn, kneron = (np.load(bundles(kind) / "sample0.input0.npy") for kind in ("rknn", "kneron"))
    assert (rknn.shape, rknn.dtype, kneron.dtype) == ((1, 32, 32, 3), np.uint8, np.float32)
    assert np.array_equal(kneron, rknn.transpose(0, 3, 1, 2) - 128.0)
    assert (bundles("rknn") / "sample0.input0.bin").read_bytes() == rknn.tobytes()
    (source,) = run_onnx(EXAMPLE, normalised(kneron + 128).astype(np.float32))
    assert np.allclose(np.load(bundles("rknn") / "sample0.expected0.npy"), source, atol=1e-6)


@pytest.mark.parametrize("kind", ["onnx", "baked", "kneron", "int8"])
def test_a_right_device_passes_and_so_does_the_bundle_alone(bundles, kind, out):
    result = on_device(bundles(kind), out)
    assert (result.verdict, result.mistakes) == ("passed", []), result.reason
    assert (result.checks[0].outputs[0].min_agreement == 0.98) == (kind == "int8")
    assert onnxport.verify(bundles(kind)).verdict == "passed"


def as_nhwc(x):
    return x.transpose(0, 2, 3, 1).reshape(x.shape)


PLANTED = [
    ("onnx", normalised, unit, ["normalised-twice"]),
    ("onnx", pixels, unit, ["not-normalised"]),
    ("onnx", lambda x: pixels(x) / 255, unit, ["not-normalised"]),
    ("onnx", lambda x: normalised(pixels(x) / 255), unit, ["scaled-to-0-1"]),
    ("onnx", lambda x: normalised(pixels(x)[:, ::-1]), unit, ["channel-order"]),
    ("onnx", lambda x: x[:, ::-1], unit, ["channel-order"]),
    ("onnx", np.zeros_like, unit, ["blank-input"]),
    ("onnx", as_nhwc, unit, ["layout"]),
    ("onnx", lambda x: pixels(x) - 128, unit, ["128-offset"]),
    ("onnx", same, same, ["l2-norm"]),
    ("onnx", lambda x: as_nhwc(pixels(x)[:, ::-1]), same, ["channel-order", "not-normalised", "layout", "l2-norm"]),
    ("baked", normalised, unit, ["normalised-twice"]),
    ("kneron", lambda x: x + 128, unit, ["128-offset"]),
    ("kneron", lambda x: x - 128, unit, ["128-offset"]),
    ("kneron", lambda x: (x + 128).astype(np.uint8).view(np.int8), unit, ["128-offset"]),
    ("kneron", lambda x: normalised(x + 128), unit, ["normalised-twice"]),
    ("int8", lambda x: normalised(pixels(x)[:, ::-1]), unit, ["channel-order"]),
    ("int8", same, same, ["l2-norm"]),
]


@pytest.mark.parametrize(("kind", "feed", "read", "names"), PLANTED, ids=[f"{p[0]}-{p[3][0]}" for p in PLANTED])
def test_each_usual_mistake_is_named(bundles, kind, feed, read, names, out):
    result = on_device(bundles(kind), out, feed, read)
    assert (result.verdict, result.mistakes) == ("failed", names), result.reason


def plant_on_the_simulator(bundle, tmp_path):
    def twice(x):
        return ((x - MEAN) / STD).astype(np.float32)

    cases = [
        (same, unit, []),
        (same, same, ["l2-norm"]),
        (twice, unit, ["normalised-twice"]),
        (lambda x: (x * STD + MEAN).astype(np.float32), unit, ["not-normalised"]),
        (lambda x: x[..., ::-1], unit, ["channel-order"]),
        (lambda x: x.transpose(0, 3, 1, 2).reshape(x.shape), unit, ["layout"]),
        (lambda x: x - np.uint8(128), unit, ["128-offset"]),
        (lambda x: x[:, :, ::-1], unit, None),
    ]
    with temporary_job() as job:
        toolkit = Toolkit(job)
        config = {"target_platform": "rk3588", "mean_values": [MEAN.tolist()], "std_values": [STD.tolist()]}
        toolkit.build(bundle / "model.onnx", tmp_path / "board.rknn", config)
        toolkit.worker.call("start_simulator")
        for feed, read, names in cases:
            result = on_device(
                bundle, tmp_path / "board", feed, read, lambda x: toolkit.worker.call("simulate", inputs=[x.copy()])
            )
            assert (result.verdict == "passed", result.mistakes) == (names == [], names or []), result.reason


def test_mistakes_made_on_rockchips_simulator_are_named(bundles, tmp_path):
    plant_on_the_simulator(bundles("rknn"), tmp_path)
    assert "cannot run on a PC" in onnxport.verify(bundles("rknn")).warnings[0]


@pytest.mark.sweep
def test_so_are_they_in_a_trained_model_that_rounds_badly_on_dark_pictures(data, faces, tmp_path, out):
    model = onnx.load(data / "models/mobilefacenet.onnx")
    model.graph.node.append(onnx.helper.make_node("LpNormalization", ["output"], ["embedding"], axis=1))
    model.graph.output[0].name = "embedding"
    onnx.save(model, tmp_path / "face.onnx")
    onnxport.export(tmp_path / "face.onnx", out=out, samples=faces / "astronaut.png", **FACE, **TARGETS["rknn"])
    plant_on_the_simulator(out, tmp_path)


@pytest.mark.parametrize("kind", ["onnx", "int8"])
@pytest.mark.parametrize(
    ("feed", "read"),
    [
        (lambda x: x[..., ::-1], unit),
        (lambda x: x[:, [1, 0, 2]], unit),
        (same, lambda y: 0 * y),
        (same, lambda y: 3 * y),
        (same, lambda y: np.nan * y),
        (same, lambda y: unit(y)[:, :16]),
    ],
)
def test_an_unusual_mistake_fails_and_gets_no_name(bundles, kind, feed, read, out):
    result = on_device(bundles(kind), out, feed, read)
    assert (result.verdict, result.mistakes) == ("failed", [])
    assert "None of the usual mistakes" in result.reason


def test_a_device_with_fewer_bits_needs_its_precision_named(bundles, out):
    result = on_device(bundles("kneron"), out, read=lambda y: unit(np.rint(unit(y) * 127)))
    assert (result.verdict, result.mistakes) == ("failed", [])
    assert "--precision" in result.reason
    assert onnxport.verify(bundles("kneron"), device_outputs=out, precision="int8").verdict == "passed"


def test_raw_files_and_the_command_line(bundles, out):
    bundle = bundles("onnx")
    on_device(bundle, out, read=same)
    for path in out.glob("*.npy"):
        np.load(path).astype(np.float16).tofile(path.with_suffix(".bin"))
        path.unlink()
    done = cli("verify", bundle, "--device-outputs", out, "--precision", "fp16")
    assert done.returncode == 1
    assert "the L2 norm is missing" in done.stdout

    for size, message in ((32, "dequantise"), (33, "33 bytes"), (0, "0 bytes")):
        (out / "sample1.output0.bin").write_bytes(bytes(size))
        with pytest.raises(OnnxportError, match=message):
            onnxport.verify(bundle, device_outputs=out)
    (out / "sample1.output0.bin").unlink()
    with pytest.raises(OnnxportError, match=r"no sample1\.output0\.npy"):
        onnxport.verify(bundle, device_outputs=out)
    with pytest.raises(OnnxportError, match=r"no sample0\.output0\.npy"):
        onnxport.verify(bundle, device_outputs=bundle)


def test_damaged_device_files_give_only_our_error(bundles, out):
    on_device(bundles("onnx"), out)
    rng, path = random.Random(0), out / "sample0.output0.npy"
    whole = path.read_bytes()
    for _ in range(60 * FUZZ):
        data = bytearray(whole)
        data[rng.randrange(75)] = rng.choice(b"0123456789,()<>fiucSUV' \x00\xff")
        path.write_bytes(data[: rng.choice([len(data), len(data), rng.randrange(len(data))])])
        with suppress(OnnxportError):
            onnxport.verify(bundles("onnx"), device_outputs=out)


def test_several_inputs_and_an_output_read_channels_last(tmp_path, out):
    text = """m (float[1,3,8,8] left, float[1,3,8,8] right) => (float[1,4,8,8] y) {
        a = Conv(left, w)  b = Conv(right, v)  y = Mul(a, b) }"""
    model = save(tmp_path / "pair.onnx", text, w=weights(4, 3, 1, 1), v=weights(4, 3, 1, 1, seed=1))
    bundle = onnxport.export(model, to="onnx", out=tmp_path / "bundle", mean=127, std=64, save_samples=True).path
    out.mkdir()
    for swapped, axes, names in (([0, 1], (0, 1, 2, 3), ["channel-order"]), ([], (0, 2, 3, 1), ["output-layout"])):
        for number in range(len(json.loads((bundle / "samples.json").read_text())["sets"][0]["samples"])):
            fed = [np.load(bundle / f"sample{number}.input{i}.npy") for i in range(2)]
            (y,) = run_onnx(bundle / "model.onnx", *(x[:, ::-1] if i in swapped else x for i, x in enumerate(fed)))
            y.transpose(axes).tofile(out / f"sample{number}.output0.bin")
        assert onnxport.verify(bundle, device_outputs=out).mistakes == names


def test_a_bundle_alone(bundles, out, tmp_path):
    shutil.copytree(bundles("rknn"), out)
    with (out / "model.rknn").open("ab") as file:
        file.write(b"\0")
    (out / "sample0.expected0.npy").unlink()
    done = cli("verify", out)
    assert done.returncode == 1
    assert "model.rknn, sample0.expected0.npy" in done.stdout

    plain = onnxport.export(EXAMPLE, to="onnx", out=tmp_path / "plain").path
    assert onnxport.verify(plain).verdict == "unchecked"
    for arguments, options, message in (
        ([plain], {"device_outputs": out}, "--save-samples"),
        ([plain], {"mean": 1}, "does not apply"),
        ([plain], {"min_agreement": 0.9}, "no effect"),
        ([EXAMPLE], {}, "nothing to compare"),
        ([EXAMPLE, plain], {"device_outputs": out}, "bundle alone"),
    ):
        with pytest.raises(OnnxportError, match=message):
            onnxport.verify(*arguments, **options)


def test_a_constant_model_stays_inconclusive_on_the_device(tmp_path, out):
    model = save(tmp_path / "dead.onnx", "m (float[1,4] x) => (float[1,4] y) { y = Mul(x, zero) }", zero=np.float32(0))
    bundle = onnxport.export(model, to="onnx", out=tmp_path / "bundle", save_samples=True).path
    assert on_device(bundle, out, read=same).verdict == onnxport.verify(bundle).verdict == "inconclusive"


def test_lidar_voxels_are_stored_and_rerun(tmp_path, out):
    checkpoint = save_checkpoint(tmp_path / "lidar.pth", random_backbone(widths=(16, 16, 16, 16, 16)))
    grid = {"point_range": "0,-2.4,-3,6.4,2.4,1", "voxel_size": "0.1,0.1,0.1", "coordinate_order": "xyz"}
    bundles = {
        to: onnxport.export(checkpoint, to=to, out=tmp_path / to, save_samples=True, **grid).path
        for to in ("libspconv", "onnx")
    }
    assert np.load(bundles["libspconv"] / "sample0.input0.npy").dtype == np.float16
    assert [onnxport.verify(bundle).verdict for bundle in bundles.values()] == ["passed", "passed"]
    out.mkdir()
    for number in range(2):
        expected = np.load(bundles["libspconv"] / f"sample{number}.expected0.npy")
        expected.astype(np.float16).tofile(out / f"sample{number}.output0.bin")
    assert onnxport.verify(bundles["libspconv"], device_outputs=out).verdict == "passed"


def test_a_devices_transcripts_are_held_against_sherpa_onnx(tmp_path, out):
    model, clip = ROOT / "examples/digits.nemo", ROOT / "examples/digits.flac"
    result = onnxport.export(model, to="sherpa-onnx", out=tmp_path / "bundle", samples=clip, save_samples=True)
    assert onnxport.verify(result.path).verdict == "passed"
    said = result.checks[-1].outputs[0].transcripts[0].candidate
    out.mkdir()
    for text, verdict in ((said, "passed"), (f"{said} nine", "failed")):
        (out / "transcripts.sample0.output0.txt").write_text(f"{text}\r\n")
        assert onnxport.verify(result.path, device_outputs=out).verdict == verdict
