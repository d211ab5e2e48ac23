"""The models that the benchmarks make for themselves."""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxport.formats.onnx import write_onnx

FLOAT = ir.DataType.FLOAT


def _weight(name: str, shape: tuple[int, ...], seed: int, scale: float) -> ir.Value:
    def make() -> ir.TensorProtocol:
        return ir.Tensor(np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale))

    return ir.val(name, const_value=ir.LazyTensor(make, FLOAT, ir.Shape(shape)))


def _write(path: Path, x: ir.Value, nodes: list[ir.Node], weights: list[ir.Value]) -> Path:
    for index, node in enumerate(nodes):
        node.name, node.outputs[0].name = f"n{index}", f"t{index}"
    y = nodes[-1].outputs[0]
    y.type, y.shape = x.type, x.shape
    graph = ir.Graph([x], [y], nodes=nodes, initializers=weights, opset_imports={"": 17}, name="bench")
    write_onnx(ir.Model(graph, ir_version=8, metadata_props={"key": "old"}), path)
    return path


def wide(path: Path, layers: int) -> Path:
    """MatMul, Add and Relu, at 16.8 MB a layer."""
    x = last = ir.val("x", FLOAT, (1, 2048))
    nodes, weights = [], []
    for index in range(layers):
        weights += [_weight(f"w{index}", (2048, 2048), index, 1 / 32), _weight(f"b{index}", (2048,), index, 0.01)]
        for op_type, *others in (("MatMul", weights[-2]), ("Add", weights[-1]), ("Relu",)):
            nodes.append(ir.node(op_type, [last, *others]))
            last = nodes[-1].outputs[0]
    return _write(path, x, nodes, weights)


def chain(path: Path, length: int) -> Path:
    """Add, Identity, Mul and Neg in turn, with one constant between them all."""
    x = last = ir.val("x", FLOAT, (1, 16))
    constant = ir.val("c", const_value=ir.tensor(np.linspace(0.9999, 1.0001, 16, dtype=np.float32)))
    nodes = []
    for index in range(length):
        op_type = ("Add", "Identity", "Mul", "Neg")[index % 4]
        nodes.append(ir.node(op_type, [last, constant] if index % 2 == 0 else [last]))
        last = nodes[-1].outputs[0]
    return _write(path, x, nodes, [constant])


def resnet18(path: Path) -> Path:
    """timm/resnet18.a1_in1k from Hugging Face, with its BatchNorms unfused."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    tape = ir.tape.Tape()

    def weights(layer: str, *names: str) -> list[ir.Value]:
        return [tape.initializer(ir.tensor(stored[f"{layer}.{name}"]), name=f"{layer}.{name}") for name in names]

    def block(x: ir.Value, conv: str, norm: str, stride: int) -> ir.Value:
        pads = [stored[f"{conv}.weight"].shape[-1] // 2] * 4
        y = tape.op("Conv", [x, *weights(conv, "weight")], {"strides": [stride] * 2, "pads": pads})
        return tape.op("BatchNormalization", [y, *weights(norm, "weight", "bias", "running_mean", "running_var")])

    image = ir.val("image", FLOAT, (1, 3, 224, 224))
    x = tape.op("Relu", [block(image, "conv1", "bn1", 2)])
    x = tape.op("MaxPool", [x], {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4})
    for name in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{name}.downsample.0.weight" in stored else 1
        y = block(
            tape.op("Relu", [block(x, f"{name}.conv1", f"{name}.bn1", stride)]), f"{name}.conv2", f"{name}.bn2", 1
        )
        shortcut = block(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if stride == 2 else x
        x = tape.op("Relu", [tape.op("Add", [y, shortcut])])
    pooled = tape.op("Flatten", [tape.op("GlobalAveragePool", [x])])
    logits = tape.op(
        "Gemm", [pooled, *weights("fc", "weight", "bias")], {"transB": 1}, output=ir.val("logits", FLOAT, (1, 1000))
    )
    graph = ir.Graph(
        [image], [logits], nodes=tape.nodes, initializers=tape.initializers, opset_imports={"": 17}, name="resnet18"
    )
    write_onnx(ir.Model(graph, ir_version=8), path)
    return path


def photo_crops(folder: Path, count: int) -> Path:
    """Random crops of scikit-image's colour photos."""
    import skimage.data
    from PIL import Image

    folder.mkdir()
    photos = [skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee(), skimage.data.rocket()]
    random = np.random.default_rng(0)
    for index in range(count):
        photo = photos[index * len(photos) // count]
        side = random.integers(200, min(photo.shape[:2]))
        top, left = (random.integers(0, size - side + 1) for size in photo.shape[:2])
        Image.fromarray(photo[top : top + side, left : left + side]).resize((224, 224)).save(folder / f"{index:04}.bmp")
    return folder
