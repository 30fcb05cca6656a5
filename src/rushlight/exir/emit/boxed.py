"""Functions of run-time numbers that have no prim operator, computed in one-element tensors."""

import math
import operator
from typing import Any

import torch

from rushlight.exir.emit.plan import PlanBuilder, Slot
from rushlight.exir.emit.scalars import emit_scalar_operation

_UNARY = "sqrt", "log2", "sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan"
_OPERATORS: dict[Any, tuple[str, str]] = {
    **{getattr(torch, f"_sym_{name}"): (name, "out") for name in _UNARY},
    **{getattr(math, name): (name, "out") for name in _UNARY},
    operator.pow: ("pow", "Tensor_Tensor_out"),
    operator.and_: ("bitwise_and", "Tensor_out"),
    operator.or_: ("bitwise_or", "Tensor_out"),
    operator.xor: ("bitwise_xor", "Tensor_out"),
    operator.lshift: ("bitwise_left_shift", "Tensor_out"),
    operator.rshift: ("bitwise_right_shift", "Tensor_out"),
}


def needs_boxing(target: Any, args: Any, example: Any) -> bool:
    """Small whole powers and logic are left to the prims, so that sizes stay symbolic."""
    if target is operator.pow and type(args[1]) is int and 1 <= args[1] <= 16:
        return False
    return target in _OPERATORS and not isinstance(example, bool | torch.SymBool)


def emit_boxed(plan: PlanBuilder, target: Any, args: Any, example: Any) -> Slot:
    dtype = torch.float64 if isinstance(example, float | torch.SymFloat) else torch.int64
    boxes = [plan.tensor(dtype, []) for _ in args]
    for number, box in zip(args, boxes, strict=True):
        plan.call("aten::scalar_tensor", "out", [plan.literal(number), box, box])
    name, overload = _OPERATORS[target]
    result = plan.tensor(dtype, [])
    plan.call(f"aten::{name}", overload, [*boxes, result, result])
    return emit_scalar_operation(
        plan, torch.ops.aten._local_scalar_dense.default, [result], example
    )
