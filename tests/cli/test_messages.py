"""Messages that a newcomer must be able to use: the user's own names, a next step, and no vendor's noise."""

import numpy as np
import onnx_ir as ir
import pytest
from PIL import Image

import onnxport
from detectors import square_detector, write_squares
from onnxport import OnnxportError
from onnxport.core.model import Model
from onnxport.core.names import note_source_names, source_name
from onnxport.core.records import Cost, Coverage, LayerCost, Share
from onnxport.passes.editor import Editor
from onnxport.passes.graph import node_text
from onnxport.precision import Precision
from onnxport.processing import Layout
from onnxport.program.ports import Input
from onnxport.report import wording
from onnxport.report.accuracy import accuracy_text
from onnxport.report.html import render_report
from support import EXAMPLE, cli, cli_in_new_python, save

CHAIN = "g (float[1,4] x) => (float[1,4] y) { [stem] a = Relu(x)  a_1 = Exp(a)  y = Neg(a_1) }"


@pytest.fixture
def chain(tmp_path):
    model = Model.of(ir.load(save(tmp_path / "m.onnx", CHAIN)))
    note_source_names(model)
    return model.clone().onnx


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scored")
    options = {"task": "detection", "save_samples": True, **write_squares(folder, 4)}
    return onnxport.export(square_detector(folder / "m.onnx"), to="onnx", out=folder / "out", **options)


@pytest.mark.parametrize(
    ("made", "own"),
    [("stem", "stem"), ("stem_ConvAdd", "stem"), ("y#2", "y"), ("a_1_node_2rsum", "a_1"), ("a-rs", "a"), ("stems", "")],
)
def test_a_name_that_a_tool_made_leads_back_to_the_sources(chain, made, own):
    assert source_name(made, chain.graph) == own


def test_a_rewritten_node_keeps_the_users_name(chain):
    editor = Editor(chain)
    editor.name_nodes()
    editor.add(chain.graph[2], "Abs", chain.graph[1].outputs[0])
    assert [node_text(node) for node in chain.graph] == ["Relu 'stem'", "Exp 'a_1'", "Abs 'y'", "Neg 'y'"]


def test_a_layer_without_a_name_is_not_quoted():
    cost = Cost(basis="", file_size=1, cycles=10, heaviest_layers=[LayerCost(name="", operator="Conv", cycles=5)])
    assert wording.heaviest_layers(cost) == ["Conv (added in the conversion): 50% of the cycles"]


def test_findings_and_the_quantiser_use_the_sources_names(photos, out):
    options = {"out": out, "mean": 127.5, "std": 128}
    own = {name for node in ir.load(EXAMPLE).graph for name in (node.name, node.outputs[0].name)} | {"image"}
    warnings = onnxport.export(EXAMPLE, to="kneron", chip="kl720", **options).warnings
    assert any(warning.startswith("ReduceL2 'length': ") for warning in warnings)
    record = onnxport.export(EXAMPLE, to="onnx", recipe="int8-keep-1", samples=photos, **options).budget.quantization
    assert len(record.wide_layers) == 1
    assert {*record.wide_layers, *(each.tensor for each in record.effects_after)} <= own


def test_onnxruntimes_warnings_need_verbose(tmp_path):
    text = """g (float[1,1,2,2] x) => (float[1,1,4,4] y) {
        y = Resize<mode="nearest", coordinate_transformation_mode="tf_half_pixel_for_nn">(x, , scales) }"""
    model = save(tmp_path / "m.onnx", text, opset=13, scales=np.float32([1, 1, 2, 2]))
    export = ["export", model, "--to", "onnx", "-o", tmp_path / "out"]
    done = cli_in_new_python(*export, "--quiet")
    assert (done.returncode, done.stderr) == (0, "")
    assert "tf_half_pixel_for_nn" in cli_in_new_python(*export, "--verbose").stderr


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"labels": EXAMPLE}, "Add --samples with the files that the labels describe, or leave out --labels."),
        ({"min_agreement": 0.9}, "Add a --precision below fp32, such as auto, or leave out --min-agreement."),
        ({"recipe": "int8", "precision": "int8"}, "Remove --precision, or leave out --recipe."),
    ],
)
def test_an_option_without_effect_says_what_to_change(out, options, hint):
    with pytest.raises(OnnxportError, match="has no effect") as raised:
        onnxport.export(EXAMPLE, to="onnx", out=out, **options)
    assert raised.value.hint == hint


def test_run_suggests_the_task_only_for_what_could_be_a_detector(tmp_path, out):
    Image.new("RGB", (32, 32)).save(picture := tmp_path / "a.png")
    for model, is_detector in ((square_detector(tmp_path / "m.onnx"), True), (EXAMPLE, False)):
        onnxport.export(model, to="onnx", out=out, verify=False)
        said = cli("run", out, picture).stderr
        assert ("--mean 0 --std 1" in said, "--task detection" in said) == (True, is_detector)


def test_no_loss_is_said_in_words(scored):
    assert accuracy_text(scored).endswith("). There is no loss on these samples.")
    quantized = scored.model_copy(deep=True)
    quantized.checks[0].precision, quantized.accuracy.drop_interval = Precision.INT8, (-0.4, 0.4)
    assert accuracy_text(quantized).endswith("samples. On other data, the loss could be up to 0.4 (95% interval).")
    quantized.accuracy.drop = 0.02
    assert accuracy_text(quantized).endswith("The loss is 0.0200 (95% interval -0.400 to 0.400).")


def test_the_steps_quote_names_and_leave_out_what_does_nothing(scored):
    lines = cli("inspect", scored.path).stdout.partition("In your application\n")[2].splitlines()
    assert lines[0].startswith("  Input 'x' (float32 [1, 3, ")
    assert lines[3:6] == ["    3. Divide by 255.", "    4. Transpose to NCHW.", "  Postprocessing:"]
    tensor = Input(name="input", preprocess=[Layout(layout="NHWC")])
    assert wording.instructions(tensor) == ["start from the input as the source model takes it", "transpose to NHWC"]


def test_what_ran_and_what_it_was_compared_with(scored):
    assert "Against   the source's outputs that are stored in the bundle\n" in cli("verify", scored.path).stdout
    check = scored.checks[0]
    assert wording.files_text(check) == "model.onnx (fp32)"
    assert wording.files_text(check.model_copy(update={"file": "the dequantised graph"})) == "the dequantised graph"


def test_the_top_card_has_only_the_coverage_that_leaves_something_open(scored):
    coverage = Coverage(activations=Share(reached=54, total=66), unproven=["the else branch of If 'gate'"])
    top, _, rest = render_report(scored.model_copy(update={"coverage": coverage})).partition("</header>")
    assert ("54 of 66" in top, "54 of 66" in rest) == (False, True)
    assert "no test input reached them: the else branch" in top.partition("Not checked")[2]
