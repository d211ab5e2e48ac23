"""What a build costs, against the log of the real toolkit."""

import re

import onnx_ir as ir
import pytest

import onnxport
from onnxport.core.job import temporary_job
from onnxport.targets.rknn.build_log import Compiled, cost_of
from support import cli, save, weights

NETWORK = """g (float[1,3,32,32] x) => (float[1,4,32,32] y) {
    [small] a = Conv(x, w)  [large] b = Conv<pads=[1,1,1,1]>(a, v)  [last] c = Conv(b, u)  y = Exp(c) }"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shapes = {"w": (64, 3, 1, 1), "v": (64, 64, 3, 3), "u": (4, 64, 1, 1)}
    constants = {name: weights(*shape, scale=0.1) for name, shape in shapes.items()}
    return save(tmp_path_factory.mktemp("cost") / "m.onnx", NETWORK, **constants)


@pytest.fixture(scope="module")
def exported(model):
    return onnxport.export(model, to="rknn", chip="rk3588", out=model.parent / "out")


def test_the_figures_are_those_of_the_log(exported):
    cost, log = exported.cost, (exported.path / "rknn.log").read_text()
    assert cost.cycles == sum(map(int, re.findall(r" \d+/\d+/(\d+) ", log))) > 0
    for kind, size in {"Weight": cost.weight_memory, "Internal": cost.working_memory}.items():
        assert f"Total {kind} Memory Size: {size / 1024:g}KB" in log
    assert cost.file_size == (exported.path / "model.rknn").stat().st_size
    assert cost.macs == 32 * 32 * 64 * (3 + 64 * 9 + 4)
    assert cost.estimated_ms == pytest.approx(cost.cycles / 1e6)
    assert (cost.heaviest_layers[0].name, cost.cpu_operators) == ("large", {"Exp": 1})
    for text in (cli("inspect", exported.path).stdout, (exported.path / "report.html").read_text()):
        assert re.search(rf"Estimated time at 1 GHz\D+{cost.estimated_ms:.2f} ms", text)


@pytest.mark.parametrize(
    ("old", "new"),
    [("DDR/NPU/Total", "Total/NPU/DDR"), ("Total Weight Memory", "Weights"), ("0/0/0", "n/a"), ("KB\n", "MB\n")],
)
def test_a_log_in_another_form_gives_a_warning_and_no_figures(exported, model, old, new):
    log = (exported.path / "rknn.log").read_text().replace(old, new)
    with temporary_job() as job:
        assert cost_of([Compiled(exported.path / "model.rknn", ir.load(model), log)], job) is None
    assert "left out" in job.warnings[0]


def test_a_file_much_larger_than_its_weights_names_the_layer(tmp_path):
    text = "g (float[1,1500,1,2] a, float[1,300,1,2] b) => (float[1,1800,1,2] y) { [joined] y = Concat<axis=1>(a, b) }"
    result = onnxport.check(save(tmp_path / "m.onnx", text), to="rknn", chip="rk3588")
    assert any("stores the most for Concat 'joined'" in warning for warning in result.warnings)


def test_check_compares_chips_in_one_table(model):
    done = cli("check", model, "--to", "rknn", "--chip", "RK3566, rv1106,rk2118", "--precision", "int8", COLUMNS=120)
    assert done.returncode == 1
    assert re.search(r"rk3566 +rv1106 +rk2118", done.stdout)
    assert re.search(r"Cycles +[\d,. M]+ - ", done.stdout)
    assert "The rk2118 has no int8" in done.stdout
