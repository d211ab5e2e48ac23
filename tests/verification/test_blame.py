import json

import onnx
import onnx_ir as ir

import onnxport
from onnxport.passes import simplify
from onnxport.targets.onnx import files
from support import EXAMPLE, cli


def drop_the_second_relu(editor):
    relus = [node for node in editor.nodes("Relu") if node.outputs[0].name == "relu1"]
    return sum(editor.replace_op(node, "Abs", node.inputs[0]) for node in relus)


def test_a_wrong_pass_is_named_with_its_tensor_and_can_be_skipped(out, monkeypatch):
    monkeypatch.setitem(simplify._REPEATED, "merge-casts", (drop_the_second_relu, "broke {}"))
    options = {"cut_l2_norm": True, "mean": 127.5, "std": 128, "bake_normalization": True}
    result = onnxport.export(EXAMPLE, to="onnx", out=out, **options)
    manifest = json.loads((result.path / "onnxport.json").read_text())
    assert (manifest["verdict"], manifest["broken_by"]) == ("failed", "merge-casts")
    found = manifest["first_divergence"]
    assert (found["tensor"], found["operator"]) == ("relu1", "Abs")
    assert found["relative_l2"] > 0.1
    assert "--skip-pass merge-casts. Please report this bug." in result.reason
    assert onnxport.export(EXAMPLE, to="onnx", out=out, skip_pass="merge-casts", **options).verdict == "passed"


def test_rounding_under_a_tight_tolerance_is_not_called_a_bug(out):
    result = onnxport.export(EXAMPLE, to="onnx", out=out, tolerance=1e-12)
    assert (result.verdict, result.broken_by) == ("failed", "fuse-batch-norm")
    assert ("can be rounding" in result.reason, "bug" in result.reason) == (True, False)


def test_a_fault_after_the_passes_is_laid_on_the_build(out, monkeypatch):
    def write_wrongly(model, path, hashed):
        proto = ir.to_proto(ir.load(EXAMPLE))
        proto.graph.node[2].op_type = "Abs"
        onnx.save(proto, path)
        return [path]

    monkeypatch.setattr(files, "write_onnx", write_wrongly)
    assert onnxport.export(EXAMPLE, to="onnx", out=out).broken_by == "build"


def test_verify_gives_the_first_tensor_that_differs(tmp_path):
    model = onnx.load(EXAMPLE)
    next(node for node in model.graph.node if node.output[0] == "norm1").attribute.append(
        onnx.helper.make_attribute("epsilon", 0.1)
    )
    model.graph.input[0].name = model.graph.node[0].input[0] = "renamed"
    onnx.save(model, tmp_path / "b.onnx")
    done = cli("verify", EXAMPLE, tmp_path / "b.onnx", "--json")
    found = json.loads(done.stdout)["first_divergence"]
    assert (done.returncode, found["tensor"], found["operator"]) == (1, "norm1", "BatchNormalization")
    assert [layer["relative_l2"] > 0 for layer in found["layers"][:6]] == [False] * 4 + [True] * 2
