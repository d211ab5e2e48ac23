"""Writes embedding.onnx: a small image-to-embedding network with random weights and a trailing L2 norm."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info


def embedding_model() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    nodes, weights = [], []

    def constant(name: str, values: np.ndarray) -> str:
        weights.append(onnx.numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    x = "image"
    for i, (narrow, wide) in enumerate(pairwise((3, 8, 16, 16))):
        kernel = constant(f"conv{i}.weight", random.normal(0, (2 / (9 * narrow)) ** 0.5, (wide, narrow, 3, 3)))
        ranges = {"scale": (0.5, 1.5), "bias": (-0.2, 0.2), "mean": (-0.2, 0.2), "variance": (0.5, 1.5)}
        norm = [constant(f"norm{i}.{name}", random.uniform(*span, wide)) for name, span in ranges.items()]
        nodes += [
            make_node("Conv", [x, kernel], [f"conv{i}"], strides=[2, 2], pads=[1, 1, 1, 1]),
            make_node("BatchNormalization", [f"conv{i}", *norm], [f"norm{i}"]),
            make_node("Relu", [f"norm{i}"], [x := f"relu{i}"]),
        ]
    nodes += [
        make_node("Flatten", [x], ["flat"]),
        make_node("Gemm", ["flat", constant("fc.weight", random.normal(0, 1 / 16, (256, 32)))], ["features"]),
        make_node("ReduceL2", ["features"], ["length"], axes=[1]),
        make_node("Max", ["length", constant("epsilon", np.array(1e-12))], ["divisor"]),
        make_node("Div", ["features", "divisor"], ["embedding"]),
    ]
    image = make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["batch", 3, 32, 32])
    embedding = make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, ["batch", 32])
    graph = make_graph(nodes, "embedding", [image], [embedding], weights)
    return make_model(graph, opset_imports=[make_opsetid("", 13)], ir_version=7)


if __name__ == "__main__":
    onnx.save(embedding_model(), Path(__file__).with_name("embedding.onnx"))
