"""`check --to libspconv`: one planted mistake at a time."""

import contextlib
import struct

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxport
from onnxport import OnnxportError
from onnxport.formats.libspconv import looks_like_libspconv
from support import EXAMPLE, FUZZ


def first(graph, op, skip=0):
    return [node for node in graph.node if node.op_type == op][skip]


def setting(op="SparseConvolution", skip=0, **attributes):
    def edit(graph):
        node = first(graph, op, skip)
        kept = [each for each in node.attribute if each.name not in attributes]
        del node.attribute[:]
        node.attribute.extend([*kept, *(helper.make_attribute(k, v) for k, v in attributes.items() if v is not None)])

    return edit


def renaming(op, new):
    return lambda graph: setattr(first(graph, op), "op_type", new)


def weight(change):
    def edit(graph):
        tensor = graph.initializer[0]
        tensor.CopyFrom(onnx.numpy_helper.from_array(change(onnx.numpy_helper.to_array(tensor)), tensor.name))

    return edit


def transposing(**attributes):
    def edit(graph):
        reshape = graph.node[-1]
        node = helper.make_node("Transpose", reshape.input, ["turned"], **attributes)
        reshape.input[0] = "turned"
        graph.node.insert(len(graph.node) - 1, node)

    return edit


def unrecorded_add(graph):
    add = first(graph, "Add")
    first(graph, "Relu").input[0] = add.input[0]
    graph.node.remove(add)


def unrecorded_multiply(graph):
    graph.node.append(helper.make_node("Relu", [graph.node[0].output[0]], ["gate"]))


def registered_twice(graph):
    relu = first(graph, "Relu")
    relu.input[0] = relu.output[0]


def duplicate_name(graph):
    graph.node[1].output[0] = graph.node[0].output[0]


MISTAKES = {
    "has `perm`": transposing(perm=[0, 1, 2, 4, 3]),
    "takes only": transposing(dims=[0, 2, 1, 3, 4]),
    "Fold it into": renaming("Relu", "BatchNormalization"),
    "sum of two convolutions": renaming("Add", "Concat"),
    "does not know this operator": renaming("Relu", "Gelu"),
    "has no bias": lambda graph: graph.node[0].input.pop(),
    "without its Add": unrecorded_add,
    "Nothing reads its output": unrecorded_multiply,
    "reads its own output": registered_twice,
    "name of an earlier tensor": duplicate_name,
    "null pointer": lambda graph: graph.node.append(graph.node.pop(0)),
    "overflowed fp16": weight(lambda values: values + np.float16("inf")),
    "no FLOAT16 initializer": weight(lambda values: values.astype(np.float32)),
    "layout must be": weight(lambda values: values.transpose(1, 2, 3, 4, 0)),
    "no known kernel for 3x16": weight(lambda values: values[..., :3]),
    "listed as a graph input": lambda graph: graph.input.add(name=graph.initializer[0].name),
    "has 2 inputs": lambda graph: graph.input.add(name="coords"),
    "It is transposed": setting(transposed=1),
    "activation Sigmoid": setting(activation="Sigmoid"),
    "activation LeakyReLU": setting(activation="LeakyReLU"),
    "`stride` is missing": setting(stride=None),
    "`subm` has the wrong type": setting(subm=1.0),
    "`dims` is missing": setting("Reshape", dims=None),
    "do not fit": setting("Reshape", dims=[1, -1, -1, 8]),
    "3-D with depth 1": setting(kernel_size=[3, 3]),
    "would be reused": setting(skip=6, rulebook="subm1"),
    "inverse convolution": setting(inverse=1),
    "looks like xyz": setting("ScatterDense", input_spatial_shape=[180, 180, 2]),
    "After changing the range": setting(input_spatial_shape=[41, 64, 48]),
}
DOUBTS = {
    "below 200,000": setting(output_bound=None),
    "lacks its dynamic ranges": setting(precision="int8"),
    "1x1x1": setting(kernel_size=[1, 1, 1]),
    "no ScatterDense": lambda graph: graph.node.remove(first(graph, "ScatterDense")),
}


@pytest.fixture
def check(bundle, tmp_path):
    def check_edited(edit):
        model = onnx.load(bundle / "model.onnx")
        model.producer_name = "pytorch"
        edit(model.graph)
        onnx.save(model, tmp_path / "edited.onnx")
        return onnxport.check(tmp_path / "edited.onnx", to="libspconv")

    return check_edited


@pytest.mark.parametrize("words", MISTAKES)
def test_mistake_is_named(check, words):
    assert any(words in f"{each.problem} {each.remedy}" for each in check(MISTAKES[words]).findings)


@pytest.mark.parametrize("words", DOUBTS)
def test_what_a_file_cannot_prove_is_a_warning(check, words):
    assert any(words in warning for warning in check(DOUBTS[words]).warnings)


@pytest.mark.parametrize(
    "edit",
    [
        setting(rulebook=""),
        setting("Reshape", dims=[1, -1, 6, 8]),
        renaming("Add", "QuantAdd"),
        transposing(dims=[0, 1, 2, 4, 3]),
        setting(padding=[0, 0, 0]),
    ],
)
def test_what_only_looks_like_a_mistake(check, edit):
    result = check(edit)
    assert (result.findings, result.warnings) == ([], [])


def test_old_type_codes_beside_the_model(check, tmp_path):
    (tmp_path / "in.voxels").write_bytes(struct.pack("<5i", 0x33FF1101, 2, 1, 1, 4) + bytes(8))
    (finding,) = check(lambda graph: None).findings
    assert "in.voxels" in finding.problem


def test_a_dense_model_is_checked_but_not_taken_for_a_sparse_one():
    assert not looks_like_libspconv(EXAMPLE)
    assert "Conv" in {each.operator for each in onnxport.check(EXAMPLE, to="libspconv").findings}


def test_a_broken_file_is_no_source(check, tmp_path, out):
    check(MISTAKES["has no bias"])
    with pytest.raises(OnnxportError, match="has no bias"):
        onnxport.export(tmp_path / "edited.onnx", to="onnx", out=out)


def test_damaged_files_raise_only_our_error(bundle, tmp_path):
    whole, random, path = (bundle / "model.onnx").read_bytes(), np.random.default_rng(0), tmp_path / "damaged.onnx"
    nodes_end = sum(node.ByteSize() + 3 for node in onnx.load_from_string(whole).graph.node)
    outcomes = set()
    for _ in range(60 * FUZZ):
        data = bytearray(whole if random.random() < 0.95 else whole[: random.integers(nodes_end, len(whole))])
        for place in random.integers(0, nodes_end, random.integers(1, 3)):
            data[place] = random.choice([0, 1, 2, 3, 127, 255, random.integers(256)])
        path.write_bytes(data)
        with contextlib.suppress(OnnxportError):
            result = onnxport.check(path, to="libspconv")
            outcomes.add(bool(result.findings))
            result.model_dump_json()
            onnxport.inspect(path)
            onnxport.export(path, to="libspconv", out=tmp_path / "out", verify=False)
    assert outcomes == {True, False}
