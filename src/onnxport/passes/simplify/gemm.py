"""MatMul and Add to Gemm, where both factors are matrices and the addend does not widen the product."""

import onnx_ir as ir

from onnxport.passes.constants import operand, rank_of, same_size
from onnxport.passes.editor import Editor, Rule, only_feeder


def _fuse(node: ir.Node, editor: Editor) -> bool:
    for side in (0, 1):
        product, addend = only_feeder(node, side, "MatMul"), operand(node, 1 - side)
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


FUSE_GEMM = Rule("fuse-gemm", ("Add",), _fuse, "made {} MatMul and Add pair(s) into Gemm")
