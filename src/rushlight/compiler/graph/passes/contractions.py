"""Gives each contraction its own kind of node, for the scheduler to choose an algorithm for."""

from dataclasses import replace

from rushlight.compiler.dtypes import INT8, UINT8
from rushlight.compiler.graph.contraction import Contraction, as_contraction
from rushlight.compiler.graph.expression import Expr, number
from rushlight.compiler.graph.method import Method
from rushlight.compiler.graph.quantization import as_dequantized


def find_contractions(method: Method) -> None:
    for tensor in method.tensors:
        tensor.definition = as_contraction(tensor.formula) or tensor.definition


def multiply_integers(method: Method) -> None:
    """Not those of constants, which may be folded on another processor than the target."""
    for tensor in method.tensors:
        node = tensor.definition
        if isinstance(node, Contraction) and not node.is_attention and not tensor.constant:
            in_integers = _is_bytes(node.left, node) and _is_bytes(node.right, node)
            tensor.definition = replace(node, in_integers=in_integers)


def _is_bytes(operand: Expr, node: Contraction) -> bool:
    """Whether it is dequantized from bytes, with one zero point all along the depth."""
    parts = as_dequantized(operand)
    if parts is None or parts.stored.dtype not in (INT8, UINT8):
        return False
    return abs(number(parts.zero) or 0) < 256 and parts.zero.free.isdisjoint(node.k)
