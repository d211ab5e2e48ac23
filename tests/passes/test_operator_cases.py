"""The operator cases that ship with onnx, with their later inputs made constant."""

import warnings

import numpy as np
import onnx
import pytest

import onnxport
from support import run_onnx


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return sorted(load_model_tests(kind="node"), key=lambda case: case.name)


def with_constants(case):
    """The model and its one input, or None unless onnxruntime gives the published answer for it."""
    inputs, _ = case.data_sets[0]
    if not all(isinstance(array, np.ndarray | np.generic) for arrays in case.data_sets[0] for array in arrays):
        return None
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    model.ir_version = min(model.ir_version, 13)
    for value, array in zip(model.graph.input[1:], inputs[1:], strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), value.name))
    del model.graph.input[1:]
    model.ir_version = max(model.ir_version, 4)
    feeds = [np.asarray(array) for array in inputs[:1]]
    try:
        hold_to_answers(case, run_onnx(model, *feeds))
    except Exception:
        return None
    return model, feeds


def hold_to_answers(case, outputs):
    for actual, expected in zip(outputs, case.data_sets[0][1], strict=True):
        if np.asarray(expected).dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=case.rtol, atol=case.atol, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected)


def check(cases, folder, opset=None):
    """With an opset, a refusal that names the node is allowed. A wrong answer never is."""
    wrong, kept = {}, 0
    for case in cases:
        if (prepared := with_constants(case)) is None:
            continue
        model, feeds = prepared
        onnx.save(model, folder / "case.onnx")
        try:
            result = onnxport.export(folder / "case.onnx", to="onnx", out=folder / "out", verify=False, opset=opset)
            if opset and "cannot go from opset" in result.reason:
                continue
            assert result.verdict == "unchecked"
            hold_to_answers(case, run_onnx(folder / "out/model.onnx", *feeds))
            kept += 1
        except Exception as error:
            if not (opset and "NOT_IMPLEMENTED" in str(error)):  # onnxruntime lacks some types in some opsets.
                wrong[case.name] = " ".join(repr(error).split())[:300]
    assert not wrong, "\n".join(f"{name}: {error}" for name, error in wrong.items())
    return kept


def test_every_eighth_case(cases, tmp_path):
    assert check(cases[::8] + [case for case in cases if "affine_grid_2d" in case.name], tmp_path) > 100


@pytest.mark.sweep
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("opset", [None, 11, 13, 18, 23])
def test_every_case(cases, tmp_path, opset):
    kept = check(cases, tmp_path, opset)
    print(f"{kept} cases kept their answers")
    assert kept > 500
