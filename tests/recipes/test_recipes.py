import json
import os
import random
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest

from onnxport import OnnxportError
from onnxport.keywords import all_options
from onnxport.recipes import run_recipe
from onnxport.recipes.read import read_recipe
from support import EXAMPLE, ROOT, cli, environment, save, snapshot

ONE = """
[defaults]
mean = 127.5
samples = "faces"

[[export]]
source = "face.onnx"
to = "onnx"
out = "out/face"
"""


@pytest.fixture
def recipe(tmp_path, faces):
    onnx.save(onnx.load(EXAMPLE), tmp_path / "face.onnx", save_as_external_data=True, location="face.weights")
    shutil.copytree(faces, tmp_path / "faces")
    (tmp_path / "onnxport.toml").write_text(ONE)
    return tmp_path / "onnxport.toml"


def outcomes(recipe, force=False):
    return [(row.status, row.built_because) for row in run_recipe(recipe, force=force)]


def test_the_example_builds_from_another_folder_and_is_then_skipped(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "project/examples")
    first, second = (cli("build", "project/examples/onnxport.toml", "--json", cwd=tmp_path) for _ in range(2))
    assert first.returncode == second.returncode == 0, first.stdout + first.stderr
    rows = json.loads(first.stdout)["exports"]
    assert [(row["to"], row["chip"], row["status"]) for row in rows] == [
        ("onnx", None, "passed"),
        ("rknn", "rk3588", "passed"),
        ("rknn", "rk3566", "passed"),
        ("kneron", "kl720", "passed"),
    ]
    assert (tmp_path / "project/out/embedding/rknn-rk3566/model.rknn").is_file()
    assert [row["status"] for row in json.loads(second.stdout)["exports"]] == ["unchanged"] * 4


def test_the_guides_recipe_means_what_the_guide_says(tmp_path):
    (tmp_path / "onnxport.toml").write_text((ROOT / "docs/recipes.md").read_text().split("```")[1].removeprefix("toml"))
    folders = [export.out.relative_to(tmp_path / "out").as_posix() for export in read_recipe(tmp_path)]
    assert folders == ["face/onnx", "face/rknn-rk3588", "face/rknn-rk3566", "face-kneron"]


def flip_a_bit(path):
    """Neither the size nor the time shows it."""
    stat, data = path.stat(), bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


CHANGES = {
    "the source changed": lambda at: flip_a_bit(at / "face.weights"),
    "the samples changed": lambda at: flip_a_bit(at / "faces/grey0.bmp"),
    "the samples changed ": lambda at: shutil.copy(at / "faces/grey0.bmp", at / "faces/new.bmp"),
    "mean changed": lambda at: replace_in(at / "onnxport.toml", "127.5", "127"),
    "cut_l2_norm changed": lambda at: replace_in(at / "onnxport.toml", "mean", "cut_l2_norm = true\nmean"),
    "the version of onnx changed": lambda at: replace_in(at / "out/face/onnxport.json", '"onnx": "', '"onnx": "0.'),
    "model.onnx changed in the bundle": lambda at: flip_a_bit(at / "out/face/model.onnx"),
    "report.html changed in the bundle": lambda at: (at / "out/face/report.html").unlink(),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_each_kind_of_change_builds_again(recipe, reason):
    assert outcomes(recipe) == [("passed", "there is no bundle yet")]
    CHANGES[reason](recipe.parent)
    assert outcomes(recipe) == [("passed", reason.strip())]
    assert outcomes(recipe) == [("unchanged", None)]


def test_times_and_spellings_are_no_change(recipe, tmp_path_factory):
    outcomes(recipe)
    replace_in(recipe, "127.5", '"127.5"\nsimplify = true')
    moved = shutil.copytree(recipe.parent, tmp_path_factory.mktemp("moved") / "project", copy_function=shutil.copy)
    before = snapshot(moved)
    assert outcomes(moved) == [("unchanged", None)]
    assert snapshot(moved) == before
    assert outcomes(moved, force=True) == [("passed", "--force was given")]


def test_speech_and_lidar_are_skipped_too(tmp_path):
    from examples.make_lidar import random_backbone, save_checkpoint

    save_checkpoint(tmp_path / "lidar.pth", random_backbone(widths=(16, 16, 16, 16, 16)))
    np.save(tmp_path / "frame.npy", np.random.default_rng(0).uniform(-1, 1, (3000, 4)))
    (tmp_path / "onnxport.toml").write_text(f"""
        [[export]]
        source = "lidar.pth"
        to = ["libspconv"]
        samples = ["frame.npy"]
        point_range = [-3.2, -3.2, -3, 3.2, 3.2, 1]
        voxel_size = [0.1, 0.1, 0.1]
        out = "lidar"
        [[export]]
        source = '{ROOT / "examples/digits.nemo"}'
        to = "sherpa-onnx"
        verify = false
        out = "digits"
        """)
    assert [status for status, _ in outcomes(tmp_path)] == ["passed", "unchecked"]
    assert outcomes(tmp_path) == [("unchanged", None)] * 2


def test_it_carries_on_and_never_skips_what_did_not_pass(tmp_path):
    save(tmp_path / "dead.onnx", "m (float[1,4] x) => (float[1,4] y) { y = Mul(x, zero) }", zero=np.float32(0))
    shutil.copy(EXAMPLE, tmp_path / "face.onnx")
    tables = {
        "error": 'source = "absent.onnx"',
        "failed": 'source = "face.onnx"\ntolerance = 1e-12',
        "inconclusive": 'source = "dead.onnx"',
        "passed": 'source = "face.onnx"',
    }
    for start, code in enumerate((2, 1, 3)):
        listed = list(tables)[start:]
        text = "".join(f'[[export]]\n{tables[name]}\nto = "onnx"\nout = "{name}"\n' for name in listed)
        (tmp_path / "onnxport.toml").write_text(text)
        done = cli("build", cwd=tmp_path)
        assert done.returncode == code
        statuses = [line.split()[0] for line in done.stdout.splitlines()[-len(listed) :]]
        assert statuses == [*listed[:-1], "unchanged" if start else "passed"]


def test_an_interrupt_stops_the_build(recipe):
    recipe.write_text(ONE.replace('"onnx"', '"rknn"\nchip = ["rk3588", "rk3566"]'))
    before = snapshot(recipe.parent)
    command = [sys.executable, "-m", "onnxport", "build", recipe]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "Starting rknn" in line)
        process.send_signal(signal.SIGINT)
        assert "Export 2" not in process.stderr.read()
    assert process.returncode == 130
    assert snapshot(recipe.parent) == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("mean", "maen", r"\[defaults\]: There is no key 'maen'.\s+Did you mean mean\?"),
        ("mean = 127.5", "cut-l2-norm = true", "Did you mean cut_l2_norm"),
        ("to =", "target =", r"export 1: There is no key 'target'.\s+Did you mean to\?"),
        ("[[export]]", "[[exports]]", r"Did you mean export\?"),
        ("[defaults]", "", "stands outside any table"),
        ('"onnx"', '"rkn"', "Did you mean rknn"),
        ('"onnx"', "[]", "list of names"),
        ('"onnx"', '["onnx", "ONNX"]', "both go to"),
        ('"onnx"', '["rknn", "kneron"]', "chips of their own"),
        ('"onnx"', '"onnx"\nchip = "rk3588"', "chip does not apply"),
        ('"onnx"', '"rknn"\nchip = ["../up"]', "not the name of a chip"),
        ("mean = 127.5", 'chip = "rk3588"', "No target takes the chip"),
        ("127.5", '"dark"', "mean = 'dark': "),
        ("mean = 127.5", "shape = 0.5", "shape"),
        ("mean = 127.5", "example_inputs = 5", "no key"),
        ('out = "out/face"', "", "out is missing"),
        ("mean = ", "mean =\xa0", r"The line is 'mean =\\xa0127.5'"),
        (ONE, "", "lists no exports"),
        ("out/face", r"out\face", "with / and not"),
        ("out/face", r"out\models", "with / and not"),
    ],
    ids=lambda value: value[:20],
)
def test_a_slip_is_named_before_anything_is_built(tmp_path, old, new, message):
    (tmp_path / "onnxport.toml").write_text(ONE.replace(old, new))
    with pytest.raises(OnnxportError, match=message):
        read_recipe(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_from_windows(recipe, encoding):
    expected = read_recipe(recipe)
    recipe.write_text(ONE.replace('"out/face"', r"'out\face'"), encoding, newline="\r\n")
    assert read_recipe(recipe) == expected


def test_odd_values_give_only_our_error(tmp_path):
    rng, path = random.Random(0), tmp_path / "onnxport.toml"
    values = ["0", "-1", "1e999", "nan", "true", '""', '"x"', r'"\u0000"', "[]", "[[1]]", '[1, "a"]', "{}", "{a = 1}"]
    values += ["[{a = []}]", "{a = {b = 1}}", "1979-05-27", "[true]"]
    for key in ("source", "to", "out", *all_options().keywords()):
        for value in rng.sample(values, 12):
            path.write_text(f'[defaults]\nsource = "a"\nto = "rknn"\nout = "b"\n[[export]]\n{key} = {value}')
            with suppress(OnnxportError):
                read_recipe(path)
