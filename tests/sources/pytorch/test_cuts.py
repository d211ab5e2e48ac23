"""--inputs and --outputs on a framework's model, whose inner tensors only the exported graph can give."""

import numpy as np
import pytest
import torch

import onnxport
from onnxport import OnnxportError
from onnxport.sources.pytorch import dynamic_dimensions
from support import operators, relative_l2, run_onnx, weights


@pytest.fixture
def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 2, 1), torch.nn.Tanh())


@pytest.mark.parametrize(
    ("options", "layers", "shape"),
    [
        ({"outputs": "relu", "mean": 128, "std": 64}, slice(2), (1, 3, 8, 8)),
        ({"inputs": "relu"}, slice(2, 4), (1, 4, 6, 6)),
    ],
)
def test_the_cut_file_is_that_part_of_the_module(network, out, options, layers, shape):
    result = onnxport.export(network, to="onnx", out=out, shape="1x3x8x8", **options)
    assert (result.verdict, len(operators(out / "model.onnx"))) == ("passed", 2)
    assert (result.checks[-1].subject, result.checks[-1].reference.split()[0]) == ("uncut", "PyTorch")
    expected = network[layers](torch.from_numpy(x := weights(*shape))).detach().numpy()
    assert relative_l2(run_onnx(out / "model.onnx", x)[0], expected) < 1e-5
    assert onnxport.verify(network, out).verdict == "passed"


def test_a_graph_that_was_exported_wrongly_does_not_become_the_reference(network, out, monkeypatch):
    def export_wrongly(call, options, job, real=dynamic_dimensions.export_module):
        model = real(call, options, job)
        next(node for node in model.graph if node.op_type == "Relu").op_type = "Abs"
        return model

    monkeypatch.setattr(dynamic_dimensions, "export_module", export_wrongly)
    result = onnxport.export(network, to="onnx", out=out, shape="1x3x8x8", outputs="relu")
    assert (result.verdict, "before the cut" in result.reason, out.exists()) == ("failed", True, False)


def test_an_unknown_tensor_gets_the_nearest_names(network, out):
    with pytest.raises(OnnxportError, match=r"nearest names are: .*relu"):
        onnxport.export(network, to="onnx", out=out, example_inputs=np.zeros((1, 3, 8, 8), np.float32), outputs="rellu")
