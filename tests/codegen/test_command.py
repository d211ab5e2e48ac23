"""`onnxport code`: what it writes, what it refuses, and that a user's text stays text."""

import errno
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxport
from onnxport.codegen.languages import generate_code
from onnxport.formats.bundle import read_manifest, write_manifest
from onnxport.inference.project import write_project
from onnxport.processing.text import Tokenize
from onnxport.program.ports import Bound
from onnxport.routes import find_target
from programs import PLAIN, make, new_program, run_c, run_python, with_onnxruntime
from support import ROOT, cli, save, snapshot

RELEASED = ROOT / "tests/public/f870309/bundles"
TEXTS = [
    'a"; exit(1); "',
    "back\\slash\\",
    "two\nlines",
    "what??/",
    "*/ #error /*",
    "%s%n {0}",
    "über 猫 \u202e",
    "$(shell x)'",
]


@pytest.mark.parametrize("name", sorted(path.name for path in RELEASED.iterdir()))
def test_a_released_bundle_gets_programs_that_pass_their_selftests(tmp_path, name):
    write_project(RELEASED / name, "c", tmp_path / "c")
    assert "The self-test passed." in make(tmp_path / "c", "selftest", flags=f"-Werror -pedantic {PLAIN}")
    assert len((tmp_path / "c/README.md").read_text().splitlines()) <= 10
    if name not in ("libspconv", "rknn-int8"):  # The second is for the RV1106.
        write_project(RELEASED / name, "python", tmp_path / "python")
        assert "The self-test passed." in run_python(tmp_path / "python", "selftest.py").stdout


def test_the_python_selftest_fails_on_a_wrong_step(tmp_path):
    write_project(RELEASED / "onnx", "python", tmp_path)
    (tmp_path / "model.py").write_text((tmp_path / "model.py").read_text().replace('"bgr"', '"rgb"'))
    done = run_python(tmp_path, "selftest.py", check=False)
    assert (done.returncode, "DIFFERS" in done.stdout) == (1, True)


def test_a_users_files_are_replaced_only_with_force(out):
    written = json.loads(cli("code", RELEASED / "onnx", "--language", "c", "-o", out, "--json").stdout)["files"]
    assert written == sorted(first := snapshot(out))
    (out / "notes.txt").write_text("mine")
    write_project(RELEASED / "onnx", "c", out)
    (out / "main.c").write_text("mine too")
    before = snapshot(out)
    with pytest.raises(onnxport.OnnxportError, match=r"main\.c.*\n.*--force"):
        write_project(RELEASED / "onnx", "c", out)
    assert snapshot(out) == before
    write_project(RELEASED / "lidar-onnx", "c", out, force=True)
    write_project(RELEASED / "onnx", "c", out, force=True)
    now = snapshot(out)
    assert (now["notes.txt"], "selftest/stage0.input1.npy" in now) == (b"mine", False)
    assert {name: now[name] for name in first} == first


def test_the_folder_is_neither_a_file_nor_in_the_bundle(tmp_path):
    bundle = shutil.copytree(RELEASED / "onnx", tmp_path / "bundle")
    for out, cause in ((bundle / "model.onnx", "is a file"), (bundle / "code", "inside the bundle")):
        with pytest.raises(onnxport.OnnxportError, match=cause):
            write_project(bundle, "c", out)


def test_a_language_that_the_target_lacks_is_an_error(out):
    done = cli("code", RELEASED / "libspconv", "--language", "python", "-o", out)
    assert (done.returncode, out.exists()) == (2, False)
    assert all(words in done.stderr for words in ("no Python program", "libspconv", "--language c"))


def test_a_step_without_code_is_named():
    manifest = read_manifest(RELEASED / "onnx-generated")
    manifest.inputs[0].kind, manifest.inputs[0].preprocess = "text", [Tokenize(part="ids", max_tokens=9)]
    with pytest.raises(onnxport.OnnxportError, match=r"(?s)no C code.*tokenize.*--language python"):
        generate_code(manifest, find_target("onnx"), "c")


def test_text_stays_text(tmp_path, out):
    text = "g (float[1,N] a, float[1,N] b, float[1,N] c) => (float[1,N] y, float[1,N] z) { y = Sub(a, b) z = Neg(c) }"
    model = onnx.load(path := save(tmp_path / "m.onnx", text))
    names = {"a": "int", "b": "".join(TEXTS), "c": "steps", "y": "for", "z": " ".join(TEXTS)}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
    for side in (side for node in model.graph.node for side in (node.input, node.output)):
        side[:] = [names[name] for name in side]
    onnx.save(model, path)
    onnxport.export(path, to="onnx", out=out)
    manifest, file = read_manifest(out), "".join(TEXTS).replace("/", "") + ".onnx"
    (out / "model.onnx").rename(out / file)
    manifest.target.file, manifest.task, manifest.outputs[0].classes = file, "classification", TEXTS
    manifest.inputs[0].bounds = {"N": Bound(max=99)}
    write_manifest(out, manifest)

    scores, inputs = np.float32([np.arange(8)]), [tmp_path / f"{at}.npy" for at in range(4)]
    for at, value in enumerate([scores, -scores, 3 * scores, np.zeros((1, 100), np.float32)]):
        np.save(inputs[at], value)
    c, python = new_program(out, "c"), new_program(out, "python")
    make(c, "selftest", "run", with_onnxruntime())
    run_python(python, "selftest.py")
    for run in (lambda *a, **k: run_c(c, out, *a, **k), lambda *a, **k: run_python(python, "main.py", out, *a, **k)):
        printed = run(*inputs[:2], inputs[0]).stdout + run(*inputs[1:3], inputs[0]).stdout
        assert all(f"  {name} (" in printed for name in TEXTS)
        assert "Axis 1 of the input is 100" in run(*[inputs[3]] * 3, check=False).stderr
    for folder in (c, python):
        assert not any(name in (folder / each).read_text() for name in TEXTS for each in ("Makefile", "README.md"))


@pytest.mark.parametrize("earlier", [None, "lidar-onnx"])
def test_a_full_disk_leaves_no_part_of_a_program(tmp_path, out, monkeypatch, earlier):
    def fill_up(self, content):
        if next(count) == 3:
            write_bytes(self, b"")
            raise OSError(errno.ENOSPC, "No space left on device")
        return write_bytes(self, content)

    if earlier:
        write_project(RELEASED / earlier, "c", out)
    before, write_bytes, count = snapshot(tmp_path), Path.write_bytes, iter(range(999))
    monkeypatch.setattr(Path, "write_bytes", fill_up)
    with pytest.raises(OSError, match="No space"):
        write_project(RELEASED / "onnx", "c", out, force=True)
    assert (snapshot(tmp_path), out.exists()) == (before, bool(earlier))
    assert write_project(RELEASED / "onnx", "c", out, force=bool(earlier)).files
