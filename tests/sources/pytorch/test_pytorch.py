"""Modules, factories and .pt2 files. One file, so that torch is imported once."""

import json
import random
import threading
import zipfile
from collections import namedtuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional

import onnxport
from onnxport import OnnxportError
from support import FUZZ, cli, operators, relative_l2, run_onnx

FACTORY = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Conv2d(4, 2, 1))

def with_examples():
    return nn.Embedding(50, 4), torch.randint(50, (1, 6))

def nothing():
    return 3
"""


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture
def factory(tmp_path):
    (tmp_path / "net.py").write_text(FACTORY)
    return tmp_path / "net.py"


def trained():
    scope = {}
    exec(FACTORY, scope)
    module = scope["build"]()
    module(torch.randn(4, 3, 8, 8) * 3 + 1)
    return module


def export(source, out, **options):
    result = onnxport.export(source, to="onnx", out=out, **options)
    assert result.verdict == "passed", result.reason
    return result


def assert_same(out, module, *inputs):
    with torch.no_grad():
        expected = module(*inputs)
    assert relative_l2(run_onnx(out / "model.onnx", *(x.numpy() for x in inputs))[0], expected) < 1e-5


def names(ports):
    return [port.name for port in ports]


def test_a_module_in_training_is_exported_in_eval_mode_and_left_as_it_was(out):
    module = nn.SyncBatchNorm.convert_sync_batchnorm(trained())
    module[0].lock = threading.Lock()
    before = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    result = export(nn.DataParallel(module), out, example_inputs=torch.randn(1, 3, 8, 8), mean=127.5, std=128)
    assert all(part.training for part in module.modules())
    assert isinstance(module[1], nn.SyncBatchNorm)
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    assert result.checks[0].reference.startswith("PyTorch")
    assert_same(out, module.eval(), torch.randn(1, 3, 8, 8))
    assert torch.__path__[0].encode() not in (out / "model.onnx").read_bytes()


def test_a_small_epsilon_survives(out):
    export(Function(lambda x: torch.log(x * x + 1e-10)), out, shape="2x4")
    assert run_onnx(out / "model.onnx", np.zeros((2, 4), np.float32))[0] == pytest.approx(-23.02585)


def test_arguments_and_results_keep_their_names(out):
    Pair = namedtuple("Pair", "low high")

    class Net(nn.Module):
        def forward(self, image, extras, gain=1.0, unused=None):
            both = image.add_(extras["bias"]) * gain
            return {"range": Pair(both.amin(1), both.amax(1)), "none": None, "image": both, "again": both}

    x = torch.randn(2, 3)
    result = export(Net(), out, example_inputs={"gain": 2.0, "unused": x, "extras": {"bias": x}, "image": x})
    assert names(result.inputs) == ["image", "extras_bias", "unused"]
    assert names(result.outputs) == ["range_low", "range_high", "image_output", "again"]


def test_dynamic_dimensions_are_named_and_checked_at_other_sizes(out):
    module = trained().eval()
    result = export(module, out, shape="8x10", dynamic="batch,height,width", input_names="pixels", output_names="map")
    assert (result.inputs[0].name, result.outputs[0].name) == ("pixels", "map")
    assert result.inputs[0].shape == ["batch", 3, "height", "width"]
    assert "generated: at [2, 3, 15, 17]" in result.checks[0].samples
    assert_same(out, module, torch.randn(3, 3, 21, 5))


def test_a_branch_on_a_dynamic_dimension_does_not_pass(out):
    module = Function(lambda x: x * 2 if x.shape[1] % 2 else x + 1)
    assert onnxport.export(module, to="onnx", out=out, shape="1x8", dynamic=1).verdict == "failed"


def test_an_axis_that_the_module_fixes_is_refused(out):
    with pytest.raises(OnnxportError, match=r"Axis 1 of input 'input' cannot stay dynamic"):
        export(nn.Linear(4, 2), out, shape="1x4", dynamic=1)


class Pools(nn.Module):
    SIZES = ((1, 1), (2, 3), (3, 3), (6, 6), (20, 5), (None, 4), (7, 1))

    def forward(self, x):
        flat = [functional.adaptive_avg_pool2d(x, size) for size in self.SIZES]
        unbatched = [functional.adaptive_avg_pool2d(x[0], size) for size in (1, 3, (7, 2))]
        return *flat, *unbatched, functional.adaptive_avg_pool1d(x[0], 3), functional.adaptive_avg_pool3d(x, (2, 3, 4))


@pytest.mark.parametrize("dynamic", [None, "height,width"])
def test_adaptive_pooling_is_exact_at_any_size(out, dynamic):
    export(Pools(), out, shape="1x3x7x10", dynamic=dynamic)
    for size in [(7, 10), (1, 1), (12, 18), (5, 31)] if dynamic else [(7, 10)]:
        x = torch.randn(1, 3, *size)
        for actual, expected in zip(run_onnx(out / "model.onnx", x.numpy()), Pools()(x), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "expected"),
    [(1, ["GlobalAveragePool"]), ((4, 5), ["AveragePool"]), (3, ["MatMul", "Transpose", "MatMul", "Transpose"])],
)
def test_adaptive_pooling_uses_operators_that_npus_have(out, size, expected):
    export(nn.AdaptiveAvgPool2d(size), out, shape="1x2x8x10")
    assert [op for op in operators(out / "model.onnx") if op != "Constant"] == expected
    graph = onnx.load(out / "model.onnx").graph
    constants = {each.name for each in graph.initializer} | {n.output[0] for n in graph.node if n.op_type == "Constant"}
    assert all(node.input[1] in constants for node in graph.node if node.op_type == "MatMul")


def test_an_operator_without_an_onnx_form_is_named_with_its_line(out, capfd):
    class Net(nn.Module):
        def forward(self, x):
            return torch.linalg.eigvalsh(x + 1)

    with pytest.raises(OnnxportError) as raised:
        export(Net(), out, shape="3x3")
    assert "linalg_eigh" in raised.value.message
    assert f"test_pytorch.py, line {Net.forward.__code__.co_firstlineno + 1}" in raised.value.message
    assert len(str(raised.value)) < 500
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "function", [lambda x: x if x.max() < 1e6 else -x, lambda x: x + torch.from_numpy(np.sort(x.numpy()))]
)
def test_a_value_read_in_python_is_never_frozen(out, function):
    with pytest.raises(OnnxportError, match=r"reads a tensor's value in Python.*test_pytorch.py, line \d+"):
        export(Function(function), out, shape="2x3")


class Branch(nn.Module):
    def forward(self, x):
        if x.sum() > 0:
            return x * 2
        return x - 1


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_branch_goes_through_the_older_exporter(out):
    module = nn.Sequential(nn.AdaptiveAvgPool2d(3), torch.jit.script(Branch()))
    result = export(module, out, shape="1x2x7x8")
    assert any("older" in warning for warning in result.warnings)
    for sign in (1, -1):
        assert_same(out, module, sign * torch.rand(1, 2, 7, 8))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "shape of the module's input is unknown"),
        ({"shape": "1x5x8x8"}, r"does not run on torch.float32 \[1, 5, 8, 8\]"),
        ({"shape": "x=1x3x8x8"}, "no such input"),
        ({"shape": "8x8", "dynamic": 4}, "has no axis 4"),
        ({"shape": "8x8", "dynamic": "tall"}, "neither an axis number"),
        ({"shape": "8x8", "output_names": "a,b"}, "has 2 name"),
        ({"shape": "8x8", "output_names": "input"}, "both an input and an output"),
        ({"example_inputs": (1, 2)}, "hold no tensor"),
    ],
)
def test_bad_options_are_explained(out, options, message):
    with pytest.raises(OnnxportError, match=message):
        export(trained(), out, **options)


def test_a_factory_and_a_wrapped_checkpoint_on_the_command_line(factory, tmp_path, out):
    module = trained().eval()
    torch.save({"epoch": 3, "state_dict": nn.DataParallel(module).state_dict()}, tmp_path / "last.pth")
    arguments = ("--checkpoint", "last.pth", "--shape", "8x8", "--json")
    done = cli("export", "net.py:build", "--to", "onnx", "-o", out, *arguments, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert set(json.loads(done.stdout)["source"]["files"]) == {"net.py", "last.pth"}
    assert_same(out, module, torch.randn(1, 3, 8, 8))
    assert onnxport.verify(f"{factory}:build", out, checkpoint=tmp_path / "last.pth").verdict == "passed"
    assert onnxport.verify(f"{factory}:build", out).verdict == "failed"


def test_a_factory_can_bring_its_examples(factory, out):
    result = export(f"{factory}:with_examples", out, shape="2x9")
    assert (result.inputs[0].dtype, result.inputs[0].shape) == ("int64", [2, 9])
    assert any("no --checkpoint" in warning for warning in result.warnings)


def test_a_trainers_prefix_is_understood(factory, tmp_path, out):
    module = trained().eval()
    torch.save({"state_dict": nn.ModuleDict({"net": module}).half().state_dict()}, tmp_path / "last.ckpt")
    export(f"{factory}:build", out, checkpoint=tmp_path / "last.ckpt", shape="8x8")
    assert_same(out, module.float(), torch.randn(1, 3, 8, 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("4.bias"), r"1 missing \(4.bias\)"),
        (lambda state: state.update(extra=torch.ones(1)), r"1 unexpected \(extra\)"),
        (lambda state: state.update({"4.bias": torch.ones(3)}), r"4.bias is \[3\], not \[2\]"),
    ],
)
def test_weights_are_loaded_strictly(factory, tmp_path, out, change, message):
    state = trained().state_dict()
    change(state)
    torch.save(state, tmp_path / "last.pth")
    with pytest.raises(OnnxportError, match=message):
        export(f"{factory}:build", out, checkpoint=tmp_path / "last.pth", shape="8x8")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_files_without_a_network_say_what_to_do(factory, tmp_path, out):
    torch.save(trained().state_dict(), tmp_path / "weights.pth")
    torch.save(trained(), tmp_path / "whole.pth")
    torch.jit.script(trained()).save(tmp_path / "script.pt")
    for name, message in [
        ("weights.pth", "file.py:function --checkpoint"),
        ("whole.pth", "whole pickled module"),
        ("script.pt", "torch.jit.load"),
        ("net.py", "after a colon"),
        ("net.py:nothing", "gives a int"),
    ]:
        with pytest.raises(OnnxportError, match=message):
            export(tmp_path / name, out)
    assert onnxport.inspect(tmp_path / "weights.pth")["parameters"] == 139
    assert onnxport.inspect(f"{factory}:build")["operators"]["Conv2d"] == 2


class Saved(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = trained()
        self.offset = torch.randn(2, 1, 1)

    def forward(self, image, gain):
        features = functional.adaptive_avg_pool2d(self.body(image) + self.offset, 4)
        return {"features": features * gain, "mean": features.flatten(1).mean(1)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    module, path = Saved().eval(), tmp_path_factory.mktemp("pt2") / "saved.pt2"
    open_batch = {"image": {0: torch.export.Dim("batch")}, "gain": None}
    torch.export.save(torch.export.export(module, (torch.randn(2, 3, 9, 9), 3), dynamic_shapes=open_batch), path)
    return module, path


def edited(path, copy, suffix, edit):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(copy, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))
    return copy


def test_a_pt2_file(saved, out):
    module, path = saved
    result = export(path, out)
    assert (names(result.inputs), names(result.outputs)) == (["image"], ["features", "mean"])
    assert_same(out, lambda x: module(x, 3)["features"], torch.randn(5, 3, 9, 9))
    assert not {"Gather", "GatherND", "Where"} & set(operators(out / "model.onnx"))
    assert onnxport.inspect(path)["inputs"][0]["shape"][1:] == [3, 9, 9]
    with pytest.raises(OnnxportError, match="--dynamic does not apply"):
        export(path, out, dynamic="batch")


def test_a_pt2_file_with_a_branch_and_awkward_names(tmp_path, out):
    class Net(nn.Module):
        def forward(self, metadata, device):
            return torch.cond(metadata.sum() > 0, torch.sin, torch.cos, (torch.einsum("ij,jk->ik", metadata, device),))

    torch.export.save(torch.export.export(Net(), (torch.ones(2, 3), torch.ones(3, 2))), tmp_path / "net.pt2")
    assert names(export(tmp_path / "net.pt2", out).inputs) == ["metadata", "device"]
    assert "If" in operators(out / "model.onnx")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_modules_that_are_hard_to_copy(out):
    module = nn.utils.weight_norm(nn.Linear(3, 2))
    export(module, out, shape="1x3")
    assert_same(out, module, torch.randn(1, 3))
    with pytest.raises(OnnxportError, match="cannot be copied to the CPU"):
        export(nn.Linear(3, 2, device="meta"), out, shape="1x3")


def test_a_live_program_with_a_fixed_batch(saved, out):
    assert export(torch.export.load(saved[1]), out, shape="4x3x9x9").outputs[0].shape == [4, 2, 4, 4]


@pytest.mark.parametrize(
    ("suffix", "old", "new"),
    [
        ("model.json", "torch.ops.aten.relu.default", "torch.os.getcwd"),
        ("model.json", "torch.ops.aten.relu.default", "torch.ops.aten.from_file.default"),
        ("model.json", "Symbol(", "print("),
        ("model.json", "Symbol('", "Add('print(1)+"),
        ("model.json", '"name": "image"', '"name": "image=print(1)"'),
        ("model.json", '"body.0.weight"', '"body.0\\".weight"'),
        ("model.json", '"body.0.weight"', '"forward.__func__.weight"'),
        ("weights_config.json", '"use_pickle": false', '"use_pickle": true'),
    ],
)
def test_a_pt2_file_that_names_code_is_refused(saved, tmp_path, suffix, old, new):
    def edit(content):
        assert old.encode() in content
        return content.replace(old.encode(), new.encode())

    with pytest.raises(OnnxportError, match="runs no code"):
        onnxport.inspect(edited(saved[1], tmp_path / "edited.pt2", suffix, edit))


def test_the_pickle_and_the_guards_of_a_pt2_file_never_run(saved, tmp_path, out):
    marker = tmp_path / "ran"

    def add_guard(content):
        return json.dumps(json.loads(content) | {"guards_code": [f"open({str(marker)!r}, 'w')"]})

    pickled = f"cbuiltins\nopen\n(V{marker}\nVw\ntR.".encode()
    path = edited(saved[1], tmp_path / "pickle.pt2", "sample_inputs/model.pt", lambda _: pickled)
    export(edited(path, tmp_path / "both.pt2", "model.json", add_guard), out)
    assert not marker.exists()


def test_a_damaged_pt2_file_only_ever_gets_our_error(saved, tmp_path):
    chance, refused = random.Random(0), 0

    def damage(content):
        place = chance.randrange(len(content))
        return content[:place] + chance.choice([b"", b"9", b"-", b"x", b'"']) + content[place + 1 :]

    for index in range(40 * FUZZ):
        path = edited(saved[1], tmp_path / "damaged.pt2", chance.choice(["model.json", "config.json"]), damage)
        if index % 10 == 0:
            path.write_bytes(saved[1].read_bytes()[: 500 + 100 * index])
        try:
            onnxport.inspect(path)
        except OnnxportError:
            refused += 1
    assert refused > 20
