"""A small network, for the targets that hand an ONNX graph to a vendor's converter."""

import numpy as np
import onnx

from support import save, weights

TARGETS = {"litert": {}, "ncnn": {}, "openvino": {}, "qnn": {"chip": "sm8650"}}
PICTURES = {"mean": 127.5, "std": 128, "task": "embedding"}


def small_network(path, middle="m = Relu(c)", **more):
    """From a picture of 16x16 to 12 values. `middle` makes `m` of `c`, which is [1, 8, 8, 8]."""
    text = f"""g (float[1,3,16,16] x) => (float[1,12] y) {{
        c = Conv<strides=[2,2], pads=[1,1,1,1]>(x, w, b)  {middle}  f = Flatten(m)  y = Gemm(f, v, d) }}"""
    tensors = {"w": weights(8, 3, 3, 3, scale=0.2), "b": weights(8, seed=1, scale=0.1)}
    return save(path, text, **tensors, v=weights(512, 12, seed=2, scale=0.05), d=np.zeros(12, np.float32), **more)


def after_a_conv(path, body, **tensors):
    """`body` makes `y` of `c`, which is [1, 8, 8, 8]."""
    save(path, f"g (float[1,3,8,8] x) => (y) {{ c = Conv(x, w)  {body} }}", w=weights(8, 3, 1, 1), **tensors)
    onnx.save(onnx.shape_inference.infer_shapes(onnx.load(path)), path)
    return path


def overflowing(path):
    """Its square passes 65504 for ordinary pictures."""
    return small_network(path, "s = Mul(c, k)  q = Mul(s, s)  m = Sqrt(q)", k=np.float32(1000))
