"""Files that torch's own exporter wrote, with its adaptive pools unrolled."""

import warnings
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import onnxport
from support import operators, run_onnx, weights

BINS = (2, 3, 6, (9, 4))
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


class Pyramid(torch.nn.Module):
    def __init__(self, bins):
        super().__init__()
        self.bins = bins

    def forward(self, x):
        return tuple(functional.adaptive_avg_pool2d(x, size) for size in self.bins)


def unrolled(bins, example, **options):
    with warnings.catch_warnings(action="ignore"):
        return torch.onnx.export(Pyramid(bins).eval(), (example,), verbose=False, **options).model_proto


@pytest.fixture(scope="module")
def exported():
    return unrolled(BINS, torch.zeros(2, 3, 7, 10), dynamic_shapes=({0: torch.export.Dim("batch")},))


@pytest.fixture
def pyramid(exported):
    return onnx.ModelProto.FromString(exported.SerializeToString())


@pytest.mark.parametrize("options", [{}, {"to": "kneron", "chip": "kl720", "shape": "2x3x7x10"}])
def test_a_pyramid_leaves_four_nodes_a_pool(pyramid, tmp_path, out, options):
    assert Counter(node.op_type for node in pyramid.graph.node)["GatherND"] == len(BINS)
    onnx.save(pyramid, tmp_path / "m.onnx")
    bundle = onnxport.export(tmp_path / "m.onnx", out=out, **{"to": "onnx", **options})
    assert (bundle.verdict, bundle.warnings) == ("passed", [])
    assert Counter(operators(out / "model.onnx")) == {"MatMul": 2 * len(BINS), "Transpose": 2 * len(BINS)}
    x = weights(2 if options else 5, 3, 7, 10)
    for actual, expected in zip(run_onnx(out / "model.onnx", x), Pyramid(BINS)(torch.tensor(x)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def other_first_value(array):
    array.flat[0] = {"b": not array.flat[0], "i": 1, "f": np.nextafter(array.flat[0], np.float32(99))}[array.dtype.kind]


@pytest.mark.parametrize(("op_type", "index"), [("GatherND", 1), ("Where", 0), ("Where", 1), ("Div", 1)])
def test_a_look_alike_with_one_other_constant_stays(pyramid, rewritten, op_type, index):
    name = next(node for node in pyramid.graph.node if node.op_type == op_type).input[index]
    tensor = next(each for each in pyramid.graph.initializer if each.name == name)
    other_first_value(array := onnx.numpy_helper.to_array(tensor).copy())
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, name))
    assert "GatherND" in rewritten(pyramid)


def test_a_look_alike_that_is_not_linear_stays(pyramid, rewritten):
    """It agrees with the pool on positive values."""
    division = next(node for node in pyramid.graph.node if node.op_type == "Div")
    relu = onnx.helper.make_node("Relu", [division.input[0]], ["positive"])
    division.input[0] = "positive"
    pyramid.graph.node.insert(list(pyramid.graph.node).index(division), relu)
    assert rewritten(pyramid).count("GatherND") == 1


def assert_rolled_up(folder, bins, example, **options):
    onnx.save(unrolled(bins, example, **options), folder / "m.onnx")
    bundle = onnxport.export(folder / "m.onnx", to="onnx", out=folder / "out")
    assert bundle.verdict == "passed", bundle.reason
    # torch pools fp16 in fp32.
    assert len([name for name in operators(folder / "out/model.onnx") if name != "Cast"]) <= 4 * len(bins)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_map_so_large_that_its_indices_are_not_folded(tmp_path, dtype):
    assert_rolled_up(tmp_path, [6, 13], torch.zeros(1, 2, 65, 129, dtype=dtype))


@pytest.mark.sweep
@settings(max_examples=15)
@given(st.tuples(*[st.integers(1, 14)] * 4), st.sampled_from([(1, 1), (2, 3), (3,)]), st.booleans())
def test_any_size_with_or_without_torchs_optimiser(tmp_path_factory, sizes, leading, optimize):
    assert_rolled_up(tmp_path_factory.mktemp("pool"), [sizes[2:]], torch.zeros(*leading, *sizes[:2]), optimize=optimize)
