"""Small models in ONNX's text form, and independent ways to run them and the command line."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from fork_server import ForkServer

ROOT = Path(__file__).parent.parent
FUZZ = int(os.environ.get("ONNXPORT_FUZZ", "1"))
"""How many times the usual number of damaged files to try."""
EXAMPLE = ROOT / "examples" / "embedding.onnx"


def sweep_except(cases, *quick):
    """The cases for `parametrize`. `make test` runs those in `quick`, and `make sweep` the others."""
    cases = list(cases)
    assert all(case in cases for case in quick), quick
    marked = []
    for case in cases:
        values = case if isinstance(case, tuple) else (case,)
        marked.append(pytest.param(*values, marks=() if case in quick else pytest.mark.sweep))
    return marked


def weights(*shape, seed=0, scale=1.0):
    return (scale * np.random.default_rng(seed).standard_normal(shape)).astype(np.float32)


def parse(text, opset=17, **initializers):
    """A model from the text of a graph. Keywords become initializers."""
    domains = ', "local" : 1' if "local." in text else ""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{domains}]>\n{text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return model


def save(path, text, opset=17, **initializers):
    onnx.save(parse(text, opset, **initializers), path)
    return path


def run_onnx(model, *inputs, **named):
    """The outputs from stock onnxruntime with its optimiser off."""
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    settings.log_severity_level = 4
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, settings)
    return session.run(None, {i.name: x for i, x in zip(session.get_inputs(), inputs, strict=False)} | named)


def operators(path):
    return [node.op_type for node in onnx.load(path, load_external_data=False).graph.node]


def relative_l2(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def snapshot(folder):
    """Every file under the folder, with its bytes."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def environment(**variables):
    return os.environ | {"PYTHONPATH": str(ROOT / "src")} | {name: str(value) for name, value in variables.items()}


_SERVER = ForkServer(environment(ORT_DISABLE_TELEMETRY=1))


def cli(*arguments, cwd=None, **variables):
    """Run the command line in a forked process. Keywords are environment variables, which need a new Python."""
    if variables:
        return cli_in_new_python(*arguments, cwd=cwd, **variables)
    return _SERVER.run(list(map(str, arguments)), cwd, environment())


def cli_in_new_python(*arguments, cwd=None, **variables):
    """Run the command line as a shell does, with nothing imported yet. Keywords are environment variables."""
    command = [sys.executable, "-m", "onnxport", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, check=False)
