"""Each rewrite, and beside it the traps that it must not fall into."""

import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onnxport
from onnxport import OnnxportError
from support import EXAMPLE, operators, parse, run_onnx, save, weights

CONSTANTS = {
    "w": weights(4, 4, 3, 3),
    "halves": weights(4, 2, 3, 3),
    "b": weights(4, seed=1),
    "m": weights(4, 4, seed=2),
    "gain": weights(4, seed=3),
    "mean": weights(4, seed=4),
    "var": weights(4, seed=5) ** 2,
    "tall": weights(3, 1, 4),
    "channel": weights(4, 1, 1, seed=6),
    "deep": weights(1, 1, 4, 1, 1),
    "column": weights(2, 1),
    **{name: np.float32(v) for name, v in {"zero": 0, "one": 1, "tiny": 1e-10, "nearly": 1 + 1e-6, "two": 2}.items()},
    "zeros": np.zeros((3, 1, 1, 1, 1), np.float32),
    **{f"i{n}".replace("-", "_"): np.int64([n]) for n in (-5, -1, 0, 1, 2, 3, 4, 99)},
    "uneven": np.int64([0, 0, 0, 1, 0, 0, 2, 0]),
    "crop": np.int64([0, 0, -1, 0, 0, 0, 0, 0]),
    "channels": np.int64([0, 1, 0, 0, 0, 1, 0, 0]),
    "rows": np.int64([8, 16]),
    "copy": np.int64([0, -1]),
    "huge": np.int64([3000, 3000]),
    "yes": np.array(True),
    "scalar0": np.int64(0),
}
NORM = "BatchNormalization(a, gain, b, mean, var)"
IMAGE, ROWS, OPEN = "float[2,4,4,4] x", "float[2,4] x", "float[N,4,H,W] x"


def model_of(source, body, outputs="y", opset=17):
    used = {name: value for name, value in CONSTANTS.items() if name in body.translate(NAMES_ONLY).split()}
    model = parse(
        f"g ({source}) => ({', '.join(f'float {name}' for name in outputs.split())}) {{ {body} }}", opset, **used
    )
    feeds = {v.name: np.ones([s.dim_value or 3 for s in v.type.tensor_type.shape.dim], "f") for v in model.graph.input}
    for value in model.graph.output:
        value.ClearField("type")
    for value, array in zip(model.graph.output, run_onnx(model, **feeds), strict=True):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, [None] * array.ndim))
    return model


NAMES_ONLY = str.maketrans("(),", "   ")
CASES = {
    # BatchNorm
    "conv": (IMAGE, f"a = Conv(x, w, b) y = {NORM}", "Conv"),
    "grouped conv without bias": (IMAGE, f"a = Conv<group=2>(x, halves) y = {NORM}", "Conv"),
    "transposed conv": (IMAGE, f"a = ConvTranspose(x, w, b) y = {NORM}", "ConvTranspose"),
    "grouped transposed conv": (IMAGE, f"a = ConvTranspose<group=2>(x, halves) y = {NORM}", "ConvTranspose"),
    "gemm with alpha and beta": (ROWS, f"a = Gemm<alpha=0.5, beta=3.0>(x, m, b) y = {NORM}", "Gemm"),
    "transposed gemm, addend per row": (ROWS, f"a = Gemm<transB=1>(x, m, column) y = {NORM}", "Gemm"),
    "shared weight": (IMAGE, f"a = Conv<pads=[1,1,1,1]>(x, w) n = {NORM} y = Conv(n, w)", "Conv Conv"),
    "conv read twice": (IMAGE, f"a = Conv(x, w) n = {NORM} y = Add(n, a)", "Conv BatchNormalization Add"),
    # Per-channel arithmetic
    "scale and shift": (IMAGE, "a = Conv(x, w) c = Mul(channel, a) d = Sub(channel, c) y = Div(d, two)", "Conv"),
    "scale after norm": (IMAGE, f"a = Sin(x) n = {NORM} y = Mul(n, channel)", "Sin BatchNormalization"),
    "vector along the width": (IMAGE, "a = Conv<pads=[1,1,1,1]>(x, w) y = Add(a, b)", "Conv Add"),
    "constant that adds an axis": (IMAGE, "a = Conv(x, w) y = Mul(a, deep)", "Conv Mul"),
    "constant over the layer": (IMAGE, "a = Conv(x, w, b) y = Div(channel, a)", "Conv Div"),
    "division by zero": (IMAGE, "a = Conv(x, w, b) y = Div(a, zero)", "Conv Div"),
    "shift before padding": (IMAGE, "a = Sub(x, channel) y = Conv<pads=[1,1,1,1]>(a, w)", "Sub Conv"),
    # Gemm
    "matmul and add": (ROWS, "t = Transpose(m) a = MatMul(x, t) y = Add(b, a)", "Gemm"),
    "addend of rank three": (ROWS, "a = MatMul(x, m) y = Add(a, tall)", "MatMul Add"),
    "addend that widens": ("float[1,4] x", "a = MatMul(x, m) y = Add(a, column)", "MatMul Add"),
    "batched matmul": (IMAGE, "a = MatMul(x, m) y = Add(a, b)", "MatMul Add"),
    # Pad
    "uneven pad": (IMAGE, "a = Pad(x, uneven) y = Conv<pads=[1,0,0,2]>(a, w)", "Conv"),
    "pad before a transpose": (
        IMAGE,
        "a = Pad(x, uneven) t = Transpose<perm=[0,1,3,2]>(a) y = Conv(t, w)",
        "Transpose Conv",
    ),
    "pad of what become the channels": (
        "float[1,4,4,3] x",
        "a = Pad(x, uneven) t = Transpose<perm=[0,3,1,2]>(a) y = Conv(t, w)",
        "Pad Transpose Conv",
    ),
    "pad with a value": (IMAGE, "a = Pad(x, uneven, tiny) y = Conv(a, w)", "Pad Conv"),
    "reflecting pad": (IMAGE, 'a = Pad<mode="reflect">(x, uneven) y = Conv(a, w)', "Pad Conv"),
    "negative pad": (IMAGE, "a = Pad(x, crop) y = Conv(a, w)", "Pad Conv"),
    "pad of channels": ("float[1,2,4,4] x", "a = Pad(x, channels) y = Conv(a, w)", "Pad Conv"),
    "pad before automatic pad": (IMAGE, 'a = Pad(x, uneven) y = Conv<auto_pad="SAME_UPPER">(a, w)', "Pad Conv"),
    "pad before a pool": (IMAGE, "a = Pad(x, uneven) y = MaxPool<kernel_shape=[2,2]>(a)", "Pad MaxPool"),
    # Chains
    "transposes": (IMAGE, "a = Transpose<perm=[1,2,0,3]>(x) y = Transpose<perm=[0,3,1,2]>(a)", "Transpose"),
    "transposes that cancel": (IMAGE, "a = Transpose(x) c = Transpose(a) y = Sin(c)", "Sin"),
    "reshapes": (OPEN.replace("N", "2").replace("H,W", "4,4"), "a = Flatten(x) y = Reshape(a, rows)", "Reshape"),
    "reshape that copies a size": (OPEN, "a = Flatten<axis=2>(x) y = Reshape(a, copy)", "Flatten Reshape"),
    "shape made at run time": (
        OPEN,
        "s = Shape(x) n = Gather(s, scalar0) u = Unsqueeze(n, i0) t = Concat<axis=0>(u, i_1) y = Reshape(x, t)",
        "Reshape",
    ),
    "slices on two axes": (OPEN, "a = Slice(x, i1, i3, i1) y = Slice(a, i_1, i_5, i2, i_1)", "Slice"),
    "slices on one axis": (IMAGE, "a = Slice(x, i1, i99, i_1) y = Slice(a, i1, i_1, i3)", "Slice"),
    "slices from an unknown end": (OPEN, "a = Slice(x, i0, i_1, i3) y = Slice(a, i_1, i99, i3)", "Slice Slice"),
    "reversing slice": (IMAGE, "a = Slice(x, i_1, i_5, i3, i_1) y = Slice(a, i0, i2, i3)", "Slice Slice"),
    "widening cast": (IMAGE, "a = Cast<to=11>(x) c = Cast<to=1>(a) y = Sin(c)", "Sin"),
    "narrowing cast": (IMAGE, "a = Cast<to=6>(x) y = Cast<to=1>(a)", "Cast Cast"),
    # No-ops
    "no-ops": (IMAGE, "a = Mul(one, x) c = Dropout(a) d = Concat<axis=0>(c) e = Sin(d) y = Sub(e, zero)", "Sin"),
    "epsilon": (IMAGE, "a = Mul(x, x) c = Add(a, tiny) y = Log(c)", "Mul Add Log"),
    "nearly one": (IMAGE, "y = Mul(x, nearly)", "Mul"),
    "zero minus": (IMAGE, "y = Sub(zero, x)", "Sub"),
    "zeros that broadcast": (IMAGE, "y = Add(x, zeros)", "Add"),
    "slice of an unknown length": (OPEN, "y = Slice(x, i0, i4, i3)", "Slice"),
    "input straight to output": (IMAGE, "y = Mul(x, one)", "Identity"),
    # Folding
    "static shape": (IMAGE, "s = Shape(x) c = ReduceProd(s) f = Cast<to=1>(c) y = Div(x, f)", "Div"),
    "large result": ("float[1] x", "c = ConstantOfShape(huge) y = Max(x, c)", "ConstantOfShape Max"),
    "abs of a size less five": (
        OPEN,
        "s = Shape<end=1>(x) d = Add(s, i_5) a = Abs(d) f = Cast<to=1>(a) y = Mul(x, f)",
        "Shape Add Abs Cast Mul",
    ),
    "one name on two axes": (
        "float[size,size] x",
        "s = Shape(x) r = Slice(s, i_1, i_5, i0, i_1) y = Reshape(x, r)",
        "Shape Slice Reshape",
    ),
    "decided branch": (
        IMAGE,
        "y = If(yes) <then_branch = t () => (float[2,4,4,4] p) { p = Sin(x) },"
        " else_branch = e () => (float[2,4,4,4] q) { q = Cos(x) }>",
        "Sin",
    ),
    "equal nodes": (IMAGE, "a = Sin(x) c = Sin(x) y = Add(a, c)", "Sin Add"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_keeps_the_answer(rewritten, name):
    source, body, expected = CASES[name]
    assert rewritten(model_of(source, body)) == expected.split()


def test_a_tensor_that_is_an_output_is_not_fused_away(rewritten):
    assert rewritten(model_of(IMAGE, f"a = Conv(x, w) y = {NORM}", "y a")) == ["Conv", "BatchNormalization"]


def test_outputs_keep_their_names_when_they_turn_out_equal_or_constant(rewritten):
    rewritten(model_of(IMAGE, "y = Sin(x) z = Sin(x) c = Identity(y) d = Shape(x) e = Add(b, b)", "y z c d e"))


def test_an_old_softmax_of_constants_is_not_folded_as_a_new_one(rewritten):
    rewritten(model_of("float[3,3] x", "s = Softmax<axis=1>(w) y = Add(x, s)", opset=11))


def test_stored_shapes_are_not_believed(rewritten):
    model = parse("g (float[N,4] x) => (float[1,4] y, int64[2] s) { a = Sin(x) y = Cos(a) s = Shape(y) }")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("a", 1, [1, 4]))
    assert "Shape" in rewritten(model)


def test_subgraphs_and_functions_are_simplified(rewritten, tmp_path):
    text = f"""g (float[2,4,4,4] x, bool c) => (float[2,4,?,?] y) {{
        y = If(c) <then_branch = t () => (float[2,4,2,2] p) {{ a = local.F(x, w) p = {NORM} }},
                   else_branch = e () => (float[2,4,4,4] q) {{ q = Mul(x, one) }}> }}
        <domain: "local", opset_import: ["" : 17]> F (u, k) => (v) {{ v = Conv(u, k) }}"""
    rewritten(parse(text, **{name: CONSTANTS[name] for name in ("w", "gain", "b", "mean", "var", "one")}))
    written = onnx.load(tmp_path / "out/model.onnx")
    branches = {each.name: [node.op_type for node in each.g.node] for each in written.graph.node[0].attribute}
    assert (branches, len(written.functions)) == ({"then_branch": ["Conv"], "else_branch": ["Identity"]}, 0)


def test_large_weights_are_folded_one_at_a_time(tmp_path, out):
    large = {f"w{i}": weights(1024, 1024, seed=i, scale=1 / 32) for i in range(12)}
    layers = (
        f"t{i} = Transpose(w{i}) m{i} = MatMul(x{i}, t{i}) a{i} = Add(m{i}, k) x{i + 1} = Mul(a{i}, k)"
        for i in range(12)
    )
    text = f"g (float[1,1024] x0) => (float[1,1024] x12) {{ {' '.join(layers)} }}"
    path = save(tmp_path / "m.onnx", text, k=weights(1024), **large)
    onnxport.export(EXAMPLE, to="onnx", out=out)  # Imports are no part of the measurement.
    tracemalloc.start()
    onnxport.export(path, to="onnx", out=out, verify=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * large["w0"].nbytes
    assert operators(out / "model.onnx") == ["Gemm"] * 12
    assert onnxport.verify(path, out).verdict == "passed"


def test_passes_are_listed_and_can_be_skipped(out):
    assert [step.name for step in onnxport.export(EXAMPLE, to="onnx", out=out).steps] == ["fuse-batch-norm"]
    for options in ({"skip_pass": "fuse-batch-norm"}, {"simplify": False}):
        assert onnxport.export(EXAMPLE, to="onnx", out=out, **options).steps == []
        assert operators(out / "model.onnx") == operators(EXAMPLE)
    with pytest.raises(OnnxportError, match="Did you mean fuse-batch-norm"):
        onnxport.export(EXAMPLE, to="onnx", out=out, skip_pass="fuse_batchnorm")


# Each keeps the shape [2, 4, 4, 4], so that they can be joined in any order.
PIECES = [
    *("Conv<pads=[1,1,1,1]>({a}, w)", "Conv<group=2, pads=[2,0,0,2]>({a}, halves, b)", "Relu({a})", "Identity({a})"),
    *("ConvTranspose<group=2, pads=[1,1,1,1]>({a}, halves)", "BatchNormalization({a}, gain, b, mean, var)"),
    *("Mul({a}, channel)", "Add(channel, {a})", "Sub(b, {a})", "Div({a}, two)", "Add({a}, zero)", "Mul(one, {a})"),
    *("Add({a}, {c})", "Sub({a}, channel)", "MatMul({a}, m)", "Max({a}, {c})", "Slice({a}, i_1, i_5, i2, i_1)"),
    *("Transpose<perm=[0,2,3,1]>({a})", "Transpose<perm=[0,1,3,2]>({a})", "Slice({a}, i0, i99, i3)"),
    "Pad({a}, uneven) {t} = Conv<pads=[0,1,0,0]>({s}, w)",
    "Flatten<axis=3>({a}) {t}p = MatMul({s}, m) {t}q = Add({t}p, b) {t}r = Shape({c}) {t} = Reshape({t}q, {t}r)",
    "Cast<to=11>({a}) {t} = Cast<to=1>({s})",
    "Unsqueeze({a}, i1) {t} = Squeeze({s}, i1)",
    "Concat<axis=3>({a}, {c}) {t}p = Slice({s}, i1, i99, i3) {t} = Slice({t}p, i0, i4, i3)",
]


@settings(max_examples=120)
@given(
    steps=st.lists(st.tuples(st.sampled_from(PIECES), st.integers(1, 2), st.integers(1, 5)), min_size=2, max_size=8),
    source=st.sampled_from([IMAGE, "float[N,4,4,4] x"]),
    second_output=st.integers(1, 12),
    opset=st.sampled_from([None, 11, 13, 21]),
)
def test_random_graphs_keep_their_answers(rewritten, steps, source, second_output, opset):
    names, lines = ["x"], []
    for index, (piece, first, second) in enumerate(steps):
        a, c = (names[max(0, len(names) - back)] for back in (first, second))
        lines.append(
            f"{'s' if '{t}' in piece else 't'}{index} = " + piece.format(a=a, c=c, s=f"s{index}", t=f"t{index}")
        )
        names.append(f"t{index}")
    outputs = " ".join(dict.fromkeys([names[-1], *names[1:][second_output - 1 : second_output]]))
    rewritten(model_of(source, " ".join(lines), outputs), **{"opset": opset} if opset else {})


@pytest.mark.parametrize("opset", [None, 11, 18])
def test_the_shared_traps_keep_their_answers(data, rewritten, opset):
    paths = sorted(data.glob("rewrite-traps/*.onnx"))
    assert paths
    for path in paths:
        rewritten(onnx.load(path), **{"opset": opset} if opset else {})
