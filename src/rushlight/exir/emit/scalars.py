"""Arithmetic on sizes and other run-time numbers, spelled with ExecuTorch's prim operators."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from rushlight.errors import UnsupportedError
from rushlight.exir.emit.plan import PlanBuilder, Slot
from rushlight.formats import schema

aten = torch.ops.aten

Prim = Callable[..., Slot]

_QUERIES = {
    aten.sym_size.int: ("aten::sym_size", "int"),
    aten.sym_numel.default: ("aten::sym_numel", ""),
    aten._local_scalar_dense.default: ("aten::_local_scalar_dense", ""),
}
_PRIMS: dict[Any, str] = {
    function: function.__name__
    for function in (
        *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv),
        *(operator.eq, operator.lt, operator.le, operator.gt, operator.ge, operator.neg),
        *(torch.sym_min, torch.sym_max, torch.sym_float, torch.sym_int),
        *(torch.sym_not, torch.sym_ite, math.ceil, math.trunc, round),
    )
}


def _power(prim: Prim, base: Slot, exponent: Any) -> Slot:
    if not isinstance(exponent, int) or not 1 <= exponent <= 16:
        raise UnsupportedError("a dynamic number raised to anything but a small whole power")
    return functools.reduce(lambda product, _: prim("mul", product, base), range(1, exponent), base)


_COMPOSED: dict[Any, Callable[..., Slot]] = {
    operator.ne: lambda prim, a, b: prim("sym_not", prim("eq", a, b)),
    operator.and_: lambda prim, a, b: prim("sym_ite", a, b, a),
    operator.or_: lambda prim, a, b: prim("sym_ite", a, a, b),
    operator.not_: lambda prim, a: prim("sym_not", a),
    operator.pos: lambda prim, a: a,
    operator.abs: lambda prim, a: prim("sym_max", a, prim("neg", a)),
    # The prim `mod` has the sign of the dividend, and Python's has that of the divisor.
    operator.mod: lambda prim, a, b: prim("sub", a, prim("mul", prim("floordiv", a, b), b)),
    operator.pow: _power,
    math.floor: lambda prim, a: prim("neg", prim("ceil", prim("neg", a))),
    torch.sym_sum: lambda prim, terms: functools.reduce(functools.partial(prim, "add"), terms),
}


ROUNDINGS = math.floor, math.ceil, math.trunc, round, torch.sym_int


def is_scalar_operation(target: Any) -> bool:
    return target in _QUERIES or target in _PRIMS or target in _COMPOSED


def emit_scalar_operation(plan: PlanBuilder, target: Any, args: Any, example: Any) -> Slot:
    if target in (operator.and_, operator.or_) and not isinstance(example, bool | torch.SymBool):
        raise UnsupportedError("a bitwise operation on dynamic integers")
    if target is round and args[1:]:
        if args[1] is not None:
            raise UnsupportedError("a dynamic number rounded to a count of digits")
        args = args[:1]
    if target in _QUERIES:
        result = _call(plan, *_QUERIES[target], *args)
    elif target in _PRIMS:
        result = _prim(plan, _PRIMS[target], *args)
    else:
        result = _COMPOSED[target](functools.partial(_prim, plan), *args)
    # The stored value is only a placeholder, but readers take the result's type from it.
    if isinstance(example, bool | torch.SymBool):
        plan.values[result.index] = schema.EValue(schema.Bool(False))
    elif isinstance(example, float | torch.SymFloat):
        plan.values[result.index] = schema.EValue(schema.Double(0.0))
    return result


def emit_bounds(plan: PlanBuilder, number: Slot, least: int | None, greatest: int | None) -> Slot:
    """The same number, clamped to its range. The compiler cannot bound a root or a rounding."""
    if least is not None:
        number = _prim(plan, "sym_max", number, least)
    return number if greatest is None else _prim(plan, "sym_min", number, greatest)


def emit_assertion(plan: PlanBuilder, condition: Any, message: str) -> None:
    """Stop the method unless `condition` holds.

    ExecuTorch has no operator for this, so a false condition selects an element that does not
    exist. The tensor that it selects from is the message, in UTF-8.
    """
    text = torch.tensor(list(message.encode() or b"?"), dtype=torch.uint8)
    index = _prim(plan, "sym_ite", condition, 0, len(text))
    out = plan.tensor(torch.uint8, [])
    plan.call(
        "aten::select_copy", "int_out", [plan.literal(text), plan.literal(0), index, out, out]
    )


def _prim(plan: PlanBuilder, name: str, *operands: Any) -> Slot:
    return _call(plan, f"executorch_prim::{name}", "Scalar", *operands)


def _call(plan: PlanBuilder, name: str, overload: str, *operands: Any) -> Slot:
    args = [*map(plan.literal, operands), plan.add(schema.Int(0))]
    plan.call(name, overload, args)
    return args[-1]
