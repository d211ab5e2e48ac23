"""Small models in the forms that onnxruntime's quantiser writes."""

from onnxruntime import quantization

from support import save, weights

NETWORK = """g (float[1,3,16,16] x) => (float[1,10] y) {
    a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)  c = Conv<pads=[1,1,1,1]>(r, v)  s = Add(c, r)
    t = Sigmoid(s)  u = Mul(t, s)  l = LeakyRelu<alpha=0.2>(u)  k = Concat<axis=1>(l, r)
    q = MaxPool<kernel_shape=[2,2], strides=[2,2]>(k)  e = AveragePool<kernel_shape=[2,2]>(q)
    p = GlobalAveragePool(e)  f = Flatten(p)  h = MatMul(f, n)  y = Gemm<transB=1>(h, m, d) }"""


def float_model(folder):
    shapes = {"w": (8, 3, 3, 3), "b": (8,), "v": (8, 8, 3, 3), "n": (16, 12), "m": (10, 12), "d": (10,)}
    return save(folder / "float.onnx", NETWORK, **{name: weights(*shape, scale=0.25) for name, shape in shapes.items()})


def quantized_model(folder, form, *, signed=True, per_channel=True):
    """`form` is QDQ, QOperator or dynamic."""
    source, path, kinds = float_model(folder), folder / f"{form}.onnx", quantization.QuantType
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=kinds.QUInt8, per_channel=per_channel)
        return path
    feeds = ({"x": weights(1, 3, 16, 16, seed=seed)} for seed in range(8))
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})()
    settings = {"activation_type": kinds.QInt8 if signed else kinds.QUInt8, "per_channel": per_channel}
    # Without VNNI, onnxruntime's integer kernels overflow on weights of 8 bits.
    quantization.quantize_static(source, path, reader, quantization.QuantFormat[form], reduce_range=True, **settings)
    return path
