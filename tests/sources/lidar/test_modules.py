"""Everything that needs torch and spconv: the sparse arithmetic, the tracer and the calling conventions."""

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import onnxport
from onnxport import OnnxportError
from onnxport.formats.onnx import write_onnx
from onnxport.formats.sparse import FEATURES, Network, Window, convolution
from onnxport.passes.sparse.lowering import lower
from onnxport.runners.sparse import Executor
from support import operators, run_onnx

torch = pytest.importorskip("torch")
sp = pytest.importorskip("spconv.pytorch")
nn, F = torch.nn, torch.nn.functional

GRID = [9, 40, 48]
VOXELS = {"point_range": "0,0,0,4.8,4,1.6", "voxel_size": "0.1,0.1,0.2", "max_points": 5, "max_voxels": 3000}


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@settings(max_examples=120)
@given(
    st.sampled_from(["submanifold", "strided", "inverse"]),
    *(triples(1, 4), triples(1, 3), triples(0, 2), triples(1, 2), triples(3, 11)),
    st.sampled_from([0.03, 0.3, 1]),
)
def test_convolutions_match_conv3d_and_spconv(tmp_path_factory, kind, kernel, stride, padding, dilation, grid, share):
    from onnxport.sources.spconv.calling import on_cpu

    kernel = tuple(size - 1 + size % 2 for size in kernel) if kind == "submanifold" else kernel
    window = Window(kernel, stride, padding, dilation)
    window = window.centred() if kind == "submanifold" else window
    assume(min(window.output_grid(grid)) > 0 and kernel != (1, 1, 1))
    random = np.random.default_rng([*kernel, *grid])
    coords = random.permutation(np.argwhere(random.random((1, *grid)) < share)).astype(np.int32)
    features = random.standard_normal((len(coords), 3)).astype(np.float32)
    weight, back = (random.standard_normal((out, *kernel, 7 - out)).astype(np.float32) for out in (4, 3))
    bias = random.standard_normal(4).astype(np.float32)

    network, geometry = Network(grid, "zyx", 3), {"stride": stride, "padding": padding, "dilation": dilation}
    x = network.add(convolution("conv", FEATURES, weight, bias, kind.replace("inverse", "strided"), **geometry))
    x = network.add(convolution("back", x, back, None, kind)) if kind == "inverse" else x
    network.outputs = [network.new("ScatterDense", "dense", x)]
    path = tmp_path_factory.getbasetemp() / "lowered.onnx"
    write_onnx(lower(network, {}), path)
    ours = [Executor(network)({FEATURES: features, "voxel_coords": coords})["dense"], *run_onnx(path, features, coords)]

    tensor, how = torch.from_numpy, (window.stride, window.padding, window.dilation)
    dense, active = torch.zeros(1, 3, *grid), torch.zeros(1, 1, *grid)
    dense[0, :, *coords[:, 1:].T], active[0, 0, *coords[:, 1:].T] = tensor(features).T, 1
    reached = active if kind == "submanifold" else F.conv3d(active, torch.ones(1, 1, *kernel), None, *how) > 0
    expected = F.conv3d(dense, tensor(weight).permute(0, 4, 1, 2, 3), tensor(bias), *how) * reached
    if kind == "inverse":  # The gradient of a convolution is its transpose.
        expected = nn.grad.conv3d_input(dense.shape, tensor(back).permute(4, 0, 1, 2, 3), expected, *how) * active
    answers = [expected]
    if reached.any():  # spconv raises where no site is left.
        make = sp.SubMConv3d if kind == "submanifold" else sp.SparseConv3d
        layers = [make(3, 4, kernel, *how, indice_key="k"), sp.SparseInverseConv3d(4, 3, kernel, "k", bias=False)]
        layers[0].weight.data, layers[0].bias.data, layers[1].weight.data = tensor(weight), tensor(bias), tensor(back)
        with on_cpu():
            x = sp.SparseConvTensor(tensor(features), tensor(coords), list(grid), 1)
            answers.append(sp.SparseSequential(*layers[: 1 + (kind == "inverse")])(x).dense())
    for actual in ours:
        for answer in answers:
            np.testing.assert_allclose(actual, answer, atol=1e-5 * max(1, float(answer.abs().max())))


class Net(nn.Module):
    """A few layers, and a `body` that decides what is done with them."""

    def __init__(self, body, **layers):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = sp.SubMConv3d(4, 16, 3, indice_key="subm"), nn.BatchNorm1d(16, eps=1e-3)
        self.second = sp.SubMConv3d(16, 16, 3, bias=False, indice_key="subm")
        self.down = sp.SparseConv3d(16, 32, 3, 2, 1, indice_key="down")
        self.extra, self.body = nn.ModuleDict(layers), body
        for statistic in (self.norm.running_mean, self.norm.running_var, self.norm.weight.data, self.norm.bias.data):
            statistic.uniform_(0.5, 1.5)

    def forward(self, x):
        return self.body(self, self.first(x))

    def block(self, x):
        features = self.norm(self.second(x).features)
        features += x.features
        return self.down(x.replace_feature(features.relu_()))


class OpenPCDet(Net):
    sparse_shape = np.array(GRID)

    def forward(self, batch_dict):
        x = sp.SparseConvTensor(batch_dict["voxel_features"], batch_dict["voxel_coords"].int(), self.sparse_shape, 1)
        x = self.first(x)
        return batch_dict | {"encoded_spconv_tensor": self.block(x), "multi_scale_3d_features": {"x_conv1": x}}


class Det3d(Net):
    def forward(self, voxel_features, coors, batch_size, input_shape):
        shape = np.array(input_shape[::-1]) + np.array([1, 0, 0])
        x = self.first(sp.SparseConvTensor(voxel_features, coors.int(), shape, batch_size))
        return self.block(x).dense().view((1, -1, 20, 24)), {"conv1": x}


class Mmdet3d(Net):
    def forward(self, voxel_features, coors, batch_size):
        x = sp.SparseConvTensor(voxel_features, coors, GRID, int(coors[-1, 0]) + 1)
        return self.block(self.first(x)).dense().view(batch_size, 160, 20, 24)


class BEVFusion(Net):
    def forward(self, voxel_features, coors, batch_size, **kwargs):
        dense = self.block(self.first(sp.SparseConvTensor(voxel_features, coors, GRID[::-1], batch_size))).dense()
        return dense.permute(0, 1, 4, 2, 3).contiguous().view(1, 160, 24, 20)


def export(module, out, to="onnx", **options):
    result = onnxport.export(module, to=to, out=out, **VOXELS, **options)
    assert result.verdict == "passed", result.reason
    return result


@pytest.mark.parametrize("to", ["onnx", "libspconv"])
@pytest.mark.parametrize("framework", [OpenPCDet, Det3d, Mmdet3d, BEVFusion])
def test_calling_conventions(out, framework, to):
    result = export(framework(None), out, to)
    assert [port.name for port in result.outputs] == ["bev"]
    assert result.inputs[1].preprocess[0].order == ("xyz" if framework is BEVFusion else "zyx")
    assert result.checks[0].reference.startswith("spconv")
    assert to == "onnx" or not onnxport.check(out, to=to).findings


def on_features(function):
    return lambda net, x: net.down(x.replace_feature(function(net, x.features, net.second(x).features))).dense()


def u_net(net, x):
    up = net.extra.up(net.down(x))
    return net.extra.mix(up.replace_feature(F.relu(torch.cat([up.features, x.features], dim=-1), inplace=True)))


def joined(net, x):
    return x.replace_feature(torch.cat((x.features, net.second(x).features), 1))


def fused_activation():
    from cumm import tensorview

    conv = sp.SubMConv3d(16, 16, 3)
    conv.act_type = tensorview.gemm.Activation.ReLU
    return conv


BOTH_TARGETS = {
    "functional": lambda: Net(on_features(lambda net, a, b: torch.relu(torch.add(a, b, alpha=2)).view(-1, 16))),
    "in place": lambda: Net(on_features(lambda net, a, b: nn.ReLU(inplace=True)(b.add_(a).mul_(0.5)))),
    "constants": lambda: Net(on_features(lambda net, a, b: 1 - (a - b) / 3 * net.norm.weight + sum([a, -b]))),
    "norm first": lambda: Net(on_features(lambda net, a, b: net.norm(F.relu(a + b)))),
    "shared conv output": lambda: Net(on_features(lambda net, a, b: net.norm(b) + F.relu(b))),
    "linear": lambda: Net(on_features(lambda net, a, b: net.extra.fc(b)), fc=nn.Linear(16, 16)),
    "1x1x1": lambda: Net(
        lambda net, x: net.extra.a(net.extra.b(x)), a=sp.SparseConv3d(16, 32, 1), b=sp.SubMConv3d(16, 16, 1)
    ),
    "concat": lambda: Net(lambda net, x: net.extra.mix(joined(net, x)), mix=sp.SubMConv3d(32, 16, 3, dilation=2)),
    "strided concat": lambda: Net(lambda net, x: net.extra.mix(joined(net, x)), mix=sp.SparseConv3d(32, 32, 2, 2)),
    "u-net": lambda: Net(u_net, up=sp.SparseInverseConv3d(32, 16, 3, "down"), mix=sp.SubMConv3d(32, 32, 3)),
    "outputs": lambda: Net(lambda net, x: {"down": net.block(x), "first": x.features, "map": [net.down(x).dense()]}),
    "fused": lambda: Net(lambda net, x: net.extra.conv(x, add_input=x), conv=fused_activation()),
}
ONNX_ONLY = {
    "Sigmoid": lambda: Net(on_features(lambda net, a, b: torch.sigmoid(a))),
    "Mul": lambda: Net(on_features(lambda net, a, b: a.clone().mul_(b))),
    "LeakyRelu": lambda: Net(on_features(lambda net, a, b: nn.LeakyReLU(0.2, inplace=True)(b))),
    "Transpose": lambda: Net(lambda net, x: net.down(x).dense(False).transpose(1, -1).reshape(32, -1)),
    "Concat": lambda: Net(lambda net, x: torch.cat([x.dense(), net.second(x).dense()], 2).flatten(1, 2)),
}


@pytest.mark.parametrize("to", ["onnx", "libspconv"])
@pytest.mark.parametrize("case", BOTH_TARGETS)
def test_operations_that_both_targets_take(out, case, to):
    export(BOTH_TARGETS[case](), out, to)
    onnx.checker.check_model(out / "model.onnx", full_check=True)
    known = {"SparseConvolution", "Add", "Relu", "ScatterDense"}
    assert to == "onnx" or set(operators(out / "model.onnx")) <= known


@pytest.mark.parametrize("operator", ONNX_ONLY)
def test_what_libspconv_lacks_is_refused_by_name(out, operator):
    export(ONNX_ONLY[operator](), out)
    result = onnxport.export(ONNX_ONLY[operator](), to="libspconv", out=out, **VOXELS)
    assert result.verdict == "failed"
    assert operator in result.reason
    assert "--to onnx" in result.reason


def through_a_view(net, a, b):
    a.view(-1, 16).relu_()
    return a


def masked(net, a, b):
    a[a < 0] = 0
    return a


def shifted(net, x):
    return net.second(sp.SparseConvTensor(x.features, x.indices + torch.tensor([0, 0, 1, 0]).int(), GRID, 1))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Net(on_features(lambda net, a, b: F.gelu(a) + b)), r"gelu was not recorded.*test_modules.py, line"),
        (lambda: Net(on_features(lambda net, a, b: a.clamp_(0, 1))), "clamp_"),
        (lambda: Net(on_features(lambda net, a, b: a.half().float())), "half"),
        (lambda: Net(on_features(lambda net, a, b: a if float(a.sum()) > 0 else b)), "into Python"),
        (lambda: Net(on_features(lambda net, a, b: a * torch.ones_like(a))), "ones_like"),
        (lambda: Net(on_features(through_a_view)), "through a view"),
        (lambda: Net(on_features(masked)), "lt|setitem"),
        (lambda: Net(lambda net, x: x.features * x.indices[:, 1:2]), "coordinates"),
        (lambda: Net(shifted), "edit of the indices"),
        (lambda: Net(lambda net, x: net.down(x).features), "Return the SparseConvTensor"),
        (lambda: Net(lambda net, x: net.extra.up(x), up=sp.SparseConvTranspose3d(16, 16, 2, 2)), "transposed"),
        (lambda: Net(lambda net, x: net.extra.pool(x), pool=sp.SparseMaxPool3d(2)), "SparseMaxPool3d"),
        (lambda: sp.SubMConv2d(4, 16, 3), "2-D"),
        (lambda: Net(lambda net, x: 1 / 0), "ZeroDivisionError"),
    ],
)
def test_what_was_not_recorded_is_named_and_nothing_stays_patched(out, make, words):
    module = make()

    def state():
        patched = sp.conv.SparseConvolution.forward, sp.SparseConvTensor.dense
        return patched, torch.get_num_threads(), torch._C._len_torch_function_stack(), module.training

    before = state()
    with pytest.raises(OnnxportError, match=words):
        onnxport.export(module, to="onnx", out=out, **VOXELS)
    assert state() == before


def test_an_unrecorded_operation_that_no_output_needs_does_no_harm(out):
    export(Net(on_features(lambda net, a, b: (F.gelu(a), b)[1])), out)


def test_layers_that_ran_and_are_not_in_the_bundle_are_named(out):
    class Detector(nn.Module):
        def __init__(self):
            super().__init__()
            self.sparse_shape, self.gain = [9, 64, 64], nn.BatchNorm1d(16)
            self.backbone = sp.SparseSequential(sp.SubMConv3d(4, 16, 3), sp.SparseConv3d(16, 16, 3, 2))
            self.rest = nn.ModuleDict({"linear": nn.Linear(16, 16), "neck": nn.Sequential(nn.Conv2d(64, 8, 3))})

        def forward(self, batch_dict):
            features, coords = batch_dict["voxel_features"], batch_dict["voxel_coords"]
            x = self.backbone(sp.SparseConvTensor(features, coords, self.sparse_shape, 1))
            bev = x.replace_feature(self.rest["linear"](self.gain(x.features))).dense().flatten(1, 2)
            return {"spatial_features": bev, "boxes": self.rest["neck"](bev)}

    grid = {"point_range": "0,-16,-3,32,16,1", "voxel_size": "0.5,0.5,0.5", "max_points": 5, "max_voxels": 4000}
    (warning,) = onnxport.export(Detector().eval(), to="onnx", out=out, **grid).warnings
    assert "Left out of Detector: rest.neck. " in warning


def test_what_one_trace_cannot_see_fails_verification(out):
    module = Net(on_features(lambda net, a, b: a / len(a)))
    assert onnxport.export(module, to="onnx", out=out, **VOXELS).verdict == "failed"


def test_exports_repeat_byte_for_byte(tmp_path):
    module = OpenPCDet(None)
    files = [export(module, tmp_path / name, "libspconv").files["model.onnx"] for name in "ab"]
    assert files[0] == files[1]


FACTORY = """
import spconv.pytorch as sp
def make():
    return sp.SparseSequential(sp.SubMConv3d(4, 16, 3), sp.SubMConv3d(16, 32, 1), sp.SparseConv3d(32, 32, 3, 2))
"""


@pytest.mark.parametrize("axes", [(0, 1, 2, 3, 4), (1, 2, 3, 4, 0), (1, 2, 3, 0, 4)])
def test_factory_takes_its_part_of_a_checkpoint_in_any_layout(tmp_path, axes):
    (tmp_path / "net.py").write_text(FACTORY)
    exec(FACTORY, scope := {})
    module, state = scope["make"](), {"head.0.weight": torch.ones(2)}
    for key, value in module.state_dict().items():
        stored = value.permute(axes).contiguous() if value.ndim == 5 else value
        state[f"backbone.{key}"] = value.reshape(stored.shape) if key == "1.weight" else stored
    torch.save({"state_dict": state}, tmp_path / "net.pth")
    export(f"{tmp_path}/net.py:make", tmp_path / "out", "libspconv", checkpoint=tmp_path / "net.pth")
    assert onnxport.verify(module, tmp_path / "out").verdict == "passed"
    assert onnxport.verify(scope["make"](), tmp_path / "out").verdict == "failed"


def test_a_pickled_model_in_the_old_format_is_a_checkpoint_too(tmp_path):
    from examples.make_lidar import random_backbone

    model = nn.Module()
    for key, value in random_backbone(widths=(4,) * 5).items():
        *path, leaf = f"encoders.lidar.backbone.{key}".split(".")
        part = model
        for name in path:
            part = part._modules.setdefault(name, nn.Module())
        part.register_buffer(leaf, torch.from_numpy(value).half())
    torch.save([7, {"net": model}], tmp_path / "whole.pth", _use_new_zipfile_serialization=False)
    found = onnxport.inspect(tmp_path / "whole.pth")
    assert (found["backbone"], found["prefix"]) == ("VoxelBackBone8x", "1.net.encoders.lidar.backbone.")
