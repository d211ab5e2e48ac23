"""MatMul and Add to Gemm, where both factors are matrices and the addend does not widen the product."""

import onnx_ir as ir

from onnxport.passes.constants import operand, rank_of, same_size
from onnxport.passes.editor import Editor, Rule, sole_producer


def _fuse_gemm(node: ir.Node, editor: Editor) -> bool:
    """Make a MatMul and an Add into a Gemm, where both factors are matrices and the addend does not widen the product."""
    for side in (0, 1):
        product = sole_producer(node, side, "MatMul")
        addend = operand(node, 1 - side)
        if product is None or addend.shape is None or addend.dtype not in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
            continue
        left, right = operand(product, 0), operand(product, 1)
        if left.shape is None or right.shape is None or (rank_of(left), rank_of(right)) != (2, 2):
            continue
        sizes = zip(addend.shape[::-1], (right.shape[1], left.shape[0]), strict=False)
        if len(addend.shape) <= 2 and all(size == 1 or same_size(size, full) for size, full in sizes):
            node.name = product.name
            return editor.replace_op(node, "Gemm", left, right, addend)
    return False


FUSE_GEMM = Rule("fuse-gemm", ("Add",), _fuse_gemm, "made {} MatMul and Add pair(s) into Gemm")
