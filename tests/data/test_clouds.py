"""Point clouds, voxel files and the voxeliser."""

import contextlib
import json
import struct

import numpy as np
import pypcd4
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxport
from onnxport import OnnxportError
from onnxport.core.job import Constraints, temporary_job
from onnxport.data.clouds import read_bin
from onnxport.data.points import PointsReader, generate_scene
from onnxport.formats.libspconv import read_tensor, write_tensor
from onnxport.keywords import parse_options
from onnxport.options.general import DataOptions, ExportOptions
from onnxport.processing.points import Voxelize
from onnxport.program.ports import Input
from onnxport.program.statements import feed_for
from onnxport.search.options import may_quantize
from onnxport.sources.sparse import PRESETS
from support import FUZZ, cli

KITTI = Voxelize(**PRESETS["kitti"], channels=4)
SCENE = generate_scene(KITTI, 0, patches=4)
COORDS = KITTI.model_copy(update={"take": "coords"})


def read(path, step=KITTI):
    with temporary_job(DataOptions.parse({"samples": path})) as job:
        samples = PointsReader([Input(name="points", preprocess=[step])], job).given()
        return [sample.values for sample in samples], " ".join(job.warnings)


@given(st.integers(0, 300), st.integers(1, 4), st.integers(1, 40))
def test_voxeliser_agrees_with_a_loop(count, max_points, max_voxels):
    limits = {"max_points": max_points, "max_voxels": max_voxels}
    step = Voxelize(range=(0, -1, 0, 2, 1, 1), voxel_size=(0.5, 0.5, 0.5), channels=4, **limits)
    cloud = np.random.default_rng(count).integers(-5, 10, (count, 5)).astype(np.float32) / 4
    cloud[::17, count % 4] = np.nan
    cells = {}
    for x, y, z, feature, _ in cloud:
        if 0 <= x < 2 and -1 <= y < 1 and 0 <= z < 1 and not np.isnan(feature):
            cells.setdefault((int(2 * z), int(2 * y + 2), int(2 * x)), []).append((x, y, z, feature))
    kept = list(cells)[:max_voxels]
    assert [tuple(row[1:]) for row in step.model_copy(update={"take": "coords"}).apply(cloud)] == kept
    np.testing.assert_allclose(step.apply(cloud).ravel(), np.ravel([np.mean(cells[k][:max_points], 0) for k in kept]))


@pytest.mark.parametrize("scale", [1, 0.05])
@pytest.mark.parametrize("columns", [3, 4, 5, 6, 7, 8, 9])
@pytest.mark.parametrize("types", [["float32"], ["float16"], ["float16", "float32"]])
def test_bin_type_and_columns_are_found(tmp_path, types, columns, scale):
    cloud = generate_scene(KITTI.model_copy(update={"channels": columns}), columns)[:2520] * np.float32(scale)
    for dtype in types:
        cloud = cloud.astype(dtype)
    cloud.tofile(tmp_path / "cloud.bin")
    np.testing.assert_array_equal(read_bin(tmp_path / "cloud.bin", 4), cloud, strict=True)


@pytest.mark.parametrize(
    "content", [SCENE.astype("f8").tobytes(), SCENE.tobytes()[:-4], np.random.default_rng(0).bytes(4800)]
)
def test_bin_that_is_no_cloud(tmp_path, content):
    (tmp_path / "cloud.bin").write_bytes(content)
    with pytest.raises(OnnxportError, match="not a cloud"):
        read(tmp_path / "cloud.bin")


def test_every_kind_of_file_gives_the_same_voxels(tmp_path):
    SCENE.tofile(tmp_path / "a.bin")
    np.save(tmp_path / "b.npy", np.hstack([SCENE, SCENE]))
    write_tensor(tmp_path / "c.tensor", SCENE)
    np.savez(tmp_path / "d.npz", voxel_features=KITTI.apply(SCENE), voxel_coords=COORDS.apply(SCENE))
    write_tensor(tmp_path / "e.voxels", KITTI.apply(SCENE))
    write_tensor(tmp_path / "e.coors", COORDS.apply(SCENE)[:, [0, 3, 2, 1]])
    clouds, warnings = read(tmp_path)
    assert len(clouds) == 5
    for cloud in clouds:
        for step in (KITTI, COORDS):
            fed = feed_for([Input(name="points", preprocess=[step])], cloud)["points"]
            np.testing.assert_array_equal(fed, step.apply(SCENE), strict=True)
    assert "b.npy has 8 columns" in warnings
    assert "e.voxels fit the grid only as xyz" in warnings


@pytest.mark.parametrize(("dtype", "runtime", "old"), [("f2", 2, 1), ("i4", 1, 2), ("f4", 3, 0), ("i8", 4, 3)])
def test_both_tables_of_type_codes(tmp_path, dtype, runtime, old):
    values, path = np.arange(6, dtype=dtype).reshape(2, 3), tmp_path / "t"
    for code in (old, runtime):
        path.write_bytes(content := struct.pack("<5i", 0x33FF1101, 2, code, 2, 3) + values.tobytes())
        np.testing.assert_array_equal(read_tensor(path).values, values, strict=True)
        assert read_tensor(path).has_old_code == (code == old)
    write_tensor(path, values)
    assert path.read_bytes() == content


def test_warnings_about_the_range_and_the_limit(tmp_path):
    np.save(tmp_path / "a.npy", np.vstack([SCENE, SCENE + 500, SCENE - 500]))
    _, warnings = read(tmp_path / "a.npy", KITTI.model_copy(update={"max_voxels": 100}))
    assert "67% of the points" in warnings
    assert "The limit of 100 drops" in warnings


def voxels(*coords):
    return {"voxel_features": np.ones((len(coords), 4)), "voxel_coords": np.array(coords, int).reshape(-1, 4)}


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"cloud": SCENE[:0]}, "empty cloud"),
        ({"cloud": SCENE[:, :3]}, "4 columns"),
        ({"cloud": SCENE + 500}, "No point"),
        ({"cloud": np.array([None])}, "of numbers"),
        (voxels(), "is empty"),
        (voxels([0, 1, 2, 3], [0, 1, 2, 3]), "1 duplicate"),
        (voxels([0, 1, -2, 3]), r"\[1, -2, 3\] off the"),
        (voxels([1, 1, 2, 3]), "batch index"),
    ],
)
def test_bad_frames_are_refused_by_name(tmp_path, arrays, words):
    np.savez(tmp_path / "frame.npz", **arrays)
    with pytest.raises(OnnxportError, match=words):
        read(tmp_path / "frame.npz")


@pytest.mark.parametrize("suffix", ["bin", "npy", "npz", "tensor"])
def test_damaged_files_raise_only_our_error(tmp_path, suffix):
    path, random = tmp_path / f"frame.{suffix}", np.random.default_rng(0)
    writers = {"npy": np.save, "npz": np.savez_compressed, "tensor": write_tensor}
    writers.get(suffix, lambda path, cloud: cloud.tofile(path))(path, SCENE[:30])
    whole = path.read_bytes()
    assert len(read(path)[0][0]["points"]) == 30
    for _ in range(200 * FUZZ):
        data = bytearray(whole[: random.integers(1, len(whole))] if random.random() < 0.3 else whole)
        data[random.integers(min(len(data), random.choice([24, 128, 1000])))] = random.integers(256)
        path.write_bytes(data)
        with contextlib.suppress(OnnxportError):
            read(path)


def firing_order(columns, beams, firings=1001):
    """A spinning sensor whose beams reach very different distances."""
    random, azimuth = np.random.default_rng(0), np.linspace(-np.pi, np.pi, firings)[:, None]
    reach = np.geomspace(3, 40, beams) * random.uniform(0.8, 1.2, (firings, beams))
    height = np.linspace(-2, 0.8, beams) + random.normal(0, 0.05, reach.shape)
    xyz = np.stack([reach * np.cos(azimuth), reach * np.sin(azimuth), height], -1).reshape(-1, 3)
    return np.hstack([xyz, random.random((len(xyz), columns - 3))]).astype(np.float32)


@pytest.mark.parametrize(("columns", "beams"), [(4, 2), (4, 3), (4, 4), (5, 2), (5, 3), (6, 2), (4, 32), (5, 16)])
@pytest.mark.parametrize("dropped", [0, 1])
def test_beams_that_fire_in_turn_are_not_taken_for_more_columns(tmp_path, columns, beams, dropped):
    cloud = firing_order(columns, beams)
    (cloud := cloud[: len(cloud) - dropped]).tofile(tmp_path / "scan.bin")
    np.testing.assert_array_equal(read_bin(tmp_path / "scan.bin", 4), cloud, strict=True)


def test_point_columns_settle_a_doubt_and_stay_with_the_bundle(checkpoint, voxels, tmp_path, out):
    firing_order(5, 2).tofile(scan := tmp_path / "scan.bin")
    result = onnxport.export(checkpoint, to="libspconv", out=out, samples=scan, **voxels)
    assert result.verdict == "inconclusive"
    assert all(words in result.reason for words in ("scan.bin", "5 or 10 columns", "read as 5", "--point-columns"))
    assert result.reason in json.loads(cli("run", out, scan, "--json").stdout)["warnings"]
    result = onnxport.export(checkpoint, to="libspconv", out=out, samples=scan, point_columns=10, **voxels)
    assert (result.verdict, result.inputs[0].point_columns) == ("passed", 10)
    for flags, columns in [((), 10), (("--point-columns", 5), 5)]:
        warnings = json.loads(cli("run", out, scan, "--json", *flags).stdout)["warnings"]
        (warning,) = [each for each in warnings if "columns" in each]
        assert all(words in warning for words in (f"scan.bin has {columns} columns", "first 4"))
    assert onnxport.verify(checkpoint, out, samples=scan, point_columns=5).verdict == "passed"


def test_stated_columns_that_the_file_contradicts(tmp_path):
    SCENE[:2500].tofile(path := tmp_path / "a.bin")
    warnings = []
    assert read_bin(path, 4, 5, warnings.append).shape == (2000, 5)
    assert "its values look like 4" in warnings[0]
    with pytest.raises(OnnxportError, match="points of 7 columns"):
        read_bin(path, 4, 7)


def test_a_ring_index_in_place_of_a_time_lag(tmp_path):
    five = KITTI.model_copy(update={"channels": 5})
    for name, fifth in {"ring": np.arange(len(SCENE)) % 32, "lag": np.arange(len(SCENE)) % 10 * 0.05}.items():
        np.save(tmp_path / f"{name}.npy", np.column_stack([SCENE, fifth]))
    assert "ring index" in read(tmp_path / "ring.npy", five)[1]
    assert "ring index" not in read(tmp_path / "ring.npy")[1] + read(tmp_path / "lag.npy", five)[1]


@pytest.mark.parametrize(
    ("options", "is_doubt"),
    [
        ({}, False),
        ({"precision": "fp16"}, False),
        ({"precision": "int8"}, True),
        ({"precision": "int8", "point_columns": 5}, False),
    ],
)
def test_a_ring_index_is_a_doubt_where_it_would_calibrate(tmp_path, options, is_doubt):
    np.save(tmp_path / "ring.npy", np.column_stack([SCENE, np.arange(len(SCENE)) % 32]))
    port = Input(name="points", preprocess=[KITTI.model_copy(update={"channels": 5})])
    given = parse_options({"samples": tmp_path} | options)
    constraints = Constraints(may_quantize=may_quantize(given.select(ExportOptions)))
    with temporary_job(given.select(DataOptions), constraints) as job:
        assert PointsReader([port], job).given()[0].values
    assert "ring index" in " ".join(job.doubts if is_doubt else job.warnings)


def named_cloud(path, encoding, cloud=SCENE):
    """With the fields in another order, and one that the model does not take."""
    rows = np.rec.fromarrays([np.arange(len(cloud), dtype="u2"), *cloud.T[[3, 0, 1, 2]]], names="ring,intensity,x,y,z")
    if encoding == "binary_compressed":
        library = pypcd4.PointCloud.from_points(
            [rows[n] for n in rows.dtype.names], rows.dtype.names, ["u2"] + ["f4"] * 4
        )
        library.save(path, pypcd4.Encoding.BINARY_COMPRESSED)
        return path
    if path.suffix == ".pcd":
        header = "VERSION 0.7\nFIELDS ring intensity x y z\nSIZE 2 4 4 4 4\nTYPE U F F F F\nCOUNT 1 1 1 1 1\n"
        header += f"WIDTH {len(rows)}\nHEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS {len(rows)}\nDATA {encoding}\n"
    else:
        header = f"ply\nformat {encoding} 1.0\nelement vertex {len(rows)}\nproperty ushort ring\n"
        header += "".join(f"property float {name}\n" for name in rows.dtype.names[1:]) + "end_header\n"
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows.tolist()) if encoding == "ascii" else ""
    path.write_bytes((header + text).encode() + (b"" if text else rows.tobytes()))
    return path


NAMED = [
    ("pcd", "ascii"),
    ("pcd", "binary"),
    ("pcd", "binary_compressed"),
    ("ply", "ascii"),
    ("ply", "binary_little_endian"),
]


@pytest.mark.parametrize(("suffix", "encoding"), NAMED)
def test_pcd_and_ply_fields_are_found_by_name(tmp_path, suffix, encoding):
    path = named_cloud(tmp_path / f"a.{suffix}", encoding, np.vstack([SCENE, np.full((1, 4), np.nan, "f")]))
    (sample,), warnings = read(tmp_path)
    np.testing.assert_array_equal(sample["points"], SCENE, strict=True)
    assert not warnings
    assert "it gets x, y, z, intensity, ring" in read(path, KITTI.model_copy(update={"channels": 5}))[1]
    with pytest.raises(OnnxportError, match="has the fields ring, intensity, x, y, z"):
        read(path, KITTI.model_copy(update={"channels": 6}))
    path.write_bytes(path.read_bytes()[:-1800])
    with pytest.raises(OnnxportError, match="cannot be read as a point cloud"):
        read(path)


@pytest.mark.parametrize(("suffix", "encoding"), NAMED)
def test_damaged_pcd_and_ply_files_raise_only_our_error(tmp_path, suffix, encoding):
    path, random = named_cloud(tmp_path / f"a.{suffix}", encoding, SCENE[:30]), np.random.default_rng(0)
    whole, refused = path.read_bytes(), 0
    for _ in range(100 * FUZZ):
        data = bytearray(whole)
        data[random.integers(300)] = random.integers(256)
        path.write_bytes(data)
        try:
            read(path)
        except OnnxportError:
            refused += 1
    assert refused > 10
