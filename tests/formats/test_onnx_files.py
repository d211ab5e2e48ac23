import os
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxport
from onnxport import OnnxportError
from onnxport.formats.onnx import FileTensor, read_onnx, write_onnx
from support import EXAMPLE, FUZZ, operators, parse, run_onnx, save, snapshot, weights

MATMUL = "g (float[2,64] x) => (float[2,64] y) { y = MatMul(x, w) }"
X, W = weights(2, 64, seed=1), weights(64, 64)


def external(folder, location="m.data"):
    folder.mkdir(exist_ok=True)
    onnx.save(parse(MATMUL, w=W), folder / "m.onnx", save_as_external_data=True, location=location)
    return folder / "m.onnx"


def test_inline_weights_stay_in_the_file_and_are_streamed(tmp_path):
    large = {f"w{i}": weights(1024, 1024, seed=i) for i in range(8)}
    text = "g (float[1024,1024] x) => (float[1024,1024] y) { y = Sum(x, " + ", ".join(large) + ") }"
    onnx.save(parse(text, **large), tmp_path / "a.onnx")
    tracemalloc.start()
    model = read_onnx(tmp_path / "a.onnx").model
    write_onnx(model, tmp_path / "b.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < large["w0"].nbytes
    written = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(tmp_path / "b.onnx").graph.initializer}
    np.testing.assert_equal(written, large)


@pytest.mark.parametrize("inline_limit", [None, 0])
def test_weights_in_attributes_subgraphs_functions_and_float_data_survive(tmp_path, inline_limit):
    model = parse(
        """g (float[2,64] x, bool c) => (float[2,64] y) {
            k = Constant<value = float[1] {0}>()
            a = MatMul(x, k)
            b = If(c) <then_branch = t () => (float[2,64] p) { p = MatMul(a, inner) },
                       else_branch = e () => (float[2,64] q) { q = Identity(a) }>
            y = local.F(b)
        }
        <domain: "local", opset_import: ["" : 17]>
        F (u) => (v) { f = Constant<value = float[1] {0}>()  v = MatMul(u, f) }"""
    )
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.helper.make_tensor("k", 1, W.shape, W.ravel().tolist()))
    model.graph.node[2].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(W.T.copy(), "inner"))
    model.functions[0].node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(2 * W, "f"))
    onnx.save(model, tmp_path / "a.onnx")
    lazy = read_onnx(tmp_path / "a.onnx").model
    assert isinstance(lazy.graph[0].attributes["value"].value, FileTensor)
    files = write_onnx(lazy, tmp_path / "b.onnx", inline_limit=inline_limit)
    assert [file.name for file in files] == ["b.onnx", "b.onnx.data"][: 1 + (inline_limit == 0)]
    feeds = (X, np.array(True))
    np.testing.assert_array_equal(run_onnx(onnx.load(files[0]), *feeds), run_onnx(model, *feeds))


def test_a_model_above_two_gigabytes_gets_one_weights_file(tmp_path, out):
    rows = 2**20 + 2**15
    with (tmp_path / "m.data").open("wb") as file:
        file.seek((rows - 1) * 2048)
        file.write(weights(512).tobytes())
    model = parse("g (int64[1] i) => (float[1,512] y) { y = Gather(w, i) }")
    table = model.graph.initializer.add(name="w", data_type=1, dims=[rows, 512], data_location=1)
    table.external_data.add(key="location", value="m.data")
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    np.save(tmp_path / "rows.npy", [[0], [rows - 1]])
    try:
        result = onnxport.export(tmp_path / "m.onnx", to="onnx", out=out, samples=tmp_path / "rows.npy")
        assert result.verdict == "passed"
        assert result.files["model.onnx.data"].size == rows * 2048 > 2**31
        np.testing.assert_array_equal(run_onnx(out / "model.onnx", np.array([rows - 1]))[0][0], weights(512))
    finally:
        (out / "model.onnx.data").unlink(missing_ok=True)


def test_a_hugging_face_cache_is_read_through_its_links(tmp_path, out):
    external(tmp_path / "blobs", "m.data")
    (tmp_path / "snapshots/main").mkdir(parents=True)
    for name, blob in (("m.onnx", "aaa"), ("m.data", "bbb")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshots/main" / name).symlink_to(f"../../blobs/{blob}")
    result = onnxport.export(tmp_path / "snapshots/main/m.onnx", to="onnx", out=out)
    assert result.verdict == "passed"
    assert list(result.source.files) == ["m.onnx", "m.data"]
    assert "model.onnx.data" not in result.files


def test_a_link_to_the_model_alone_finds_the_weights_beside_its_target(tmp_path, out):
    (tmp_path / "link.onnx").symlink_to(external(tmp_path / "real"))
    assert onnxport.export(tmp_path / "link.onnx", to="onnx", out=out).verdict == "passed"


def test_metadata_permissions_and_ir_version(tmp_path, out):
    model = parse(MATMUL, opset=13, w=W)
    model.ir_version, model.doc_string = onnx.IR_VERSION, "about"
    onnx.helper.set_model_props(model, {"kept": "ü", "replaced": "old"})
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "m.onnx").chmod(0o600)
    assert onnxport.export(tmp_path / "m.onnx", to="onnx", out=out, meta=["replaced=a=b"]).verdict == "passed"
    written = onnx.load(out / "model.onnx")
    assert {entry.key: entry.value for entry in written.metadata_props} == {"kept": "ü", "replaced": "a=b"}
    assert (written.ir_version, written.doc_string) == (7, "about")
    os.umask(mask := os.umask(0))
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()} == {0o666 & ~mask}
    assert stat.S_IMODE(out.stat().st_mode) == 0o777 & ~mask


def test_sparse_initializers_are_not_lost(tmp_path, out):
    model = parse("g (float[4] x) => (float[4] y) { y = Mul(x, w) }")
    parts = [onnx.numpy_helper.from_array(a, n) for n, a in (("w", np.float32([5, 7])), ("i", np.int64([1, 3])))]
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [4]))
    onnx.save(model, tmp_path / "m.onnx")
    assert onnxport.export(tmp_path / "m.onnx", to="onnx", out=out).verdict == "passed"
    assert run_onnx(out / "model.onnx", np.ones(4, np.float32))[0].tolist() == [0, 5, 0, 7]


def test_nodes_out_of_order_are_sorted(tmp_path, out):
    onnx.save(parse("g (float[4] x) => (float[4] y) { y = Sin(a)  a = Abs(x) }"), tmp_path / "m.onnx")
    onnxport.export(tmp_path / "m.onnx", to="onnx", out=out)
    assert operators(out / "model.onnx") == ["Abs", "Sin"]


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (EXAMPLE.read_bytes()[:20000], "truncated"),
        (EXAMPLE.read_bytes()[:-6], "truncated"),
        (b"\n<!DOCTYPE html><html></html>", "HTML page"),
        (LFS, "Git LFS pointer"),
        (b"just some text", "not a model"),
    ],
    ids=["empty", "half", "no opset", "html", "lfs", "text"],
)
def test_a_broken_model_file_is_named(tmp_path, out, content, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(OnnxportError, match=rf"m\.onnx.*{cause}"):
        onnxport.export(tmp_path / "m.onnx", to="onnx", out=out)
    assert snapshot(tmp_path) == {"m.onnx": content}


@pytest.mark.parametrize(("content", "cause"), [(None, "missing"), (bytes(100), "too short"), (LFS, "LFS pointer")])
def test_a_broken_weights_file_is_named(tmp_path, out, content, cause):
    path = external(tmp_path / "source")
    path.with_name("m.data").unlink()
    if content:
        path.with_name("m.data").write_bytes(content)
    with pytest.raises(OnnxportError, match=rf"m\.data.*{cause}"):
        onnxport.export(path, to="onnx", out=out, verify=False)
    assert not out.exists()


@pytest.mark.parametrize("location", ["../secret", "{tmp}/secret", "link"])
def test_weights_outside_the_folder_are_refused(tmp_path, location):
    (tmp_path / "secret").write_bytes(W.tobytes())
    path = external(tmp_path / "source")
    path.with_name("link").symlink_to(tmp_path / "secret")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(tmp=tmp_path)
    path.write_bytes(model.SerializeToString())
    with pytest.raises(OnnxportError, match="outside its folder"):
        read_onnx(path)


@settings(max_examples=300 * FUZZ)
@given(st.lists(st.tuples(st.integers(0, 1500), st.integers(0, 255)), max_size=4), st.none() | st.integers(1, 50000))
def test_a_damaged_file_gives_a_model_or_our_error(tmp_path, changes, length):
    content = bytearray(EXAMPLE.read_bytes())
    for position, byte in changes:
        content[position] = byte
    (tmp_path / "m.onnx").write_bytes(content[:length])
    try:
        outcome = read_onnx(tmp_path / "m.onnx").model
    except OnnxportError as error:
        outcome = error
    assert isinstance(outcome, ir.Model) or "m.onnx" in outcome.message


@pytest.mark.parametrize(("call", "lack"), [("Mul(x)", "an input"), ("MaxPool(x)", "its attribute kernel_shape")])
def test_a_node_that_lacks_a_part_is_named(tmp_path, out, call, lack):
    onnx.save(parse(f"g (float[1,1,4] x) => (float[1,1,4] y) {{ y = {call} }}"), tmp_path / "m.onnx")
    with pytest.raises(OnnxportError, match=f"'y' lacks {lack}"):
        onnxport.export(tmp_path / "m.onnx", to="onnx", out=out)


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
def test_a_model_that_is_a_link_exports(tmp_path, out, link):
    """A weight of 256 floats is small enough to be merged with its twins, and large enough to stay in its file."""
    (tmp_path / "cache").mkdir()
    stored = save(tmp_path / "cache/blob", "g (float[1,256] x) => (float[1,256] y) { y = Add(x, b) }", b=weights(256))
    link(tmp_path / "m.onnx", stored)
    assert onnxport.export(tmp_path / "m.onnx", to="onnx", out=out).verdict == "passed"
