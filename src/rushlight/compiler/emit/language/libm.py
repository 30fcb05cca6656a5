"""Functions that call the C library, once for each lane."""

import math
from collections.abc import Callable
from functools import partial

from llvmlite import ir

from rushlight.compiler.dtypes import COMPLEX128, FLOAT32, FLOAT64, INT32, INT64
from rushlight.compiler.emit.language.memory import Variable, stack_array
from rushlight.compiler.emit.language.values import (
    Operand,
    Value,
    joined,
    multiply_add,
    vector,
    where,
)
from rushlight.compiler.graph.primitives.complexes import angle, imaginary, is_infinite, real
from rushlight.compiler.graph.primitives.language import aligned
from rushlight.compiler.graph.primitives.maths import polynomial

# Microsoft's C library has these in double precision, under names that start with an underscore.
_UNDERSCORED_ON_WINDOWS = ("hypot", "j0", "j1", "y0", "y1")
# sin(r) / r in r * r, for |r| <= pi / 2
_SINE = (1.0, -0.166666562, 0.00833301302, -1.98065435e-4, 2.59994959e-6)


def libm(name: str, *operands: Operand) -> Value:
    values = aligned(*operands)
    first = values[0]
    symbol = name + "f" if first.dtype == FLOAT32 else name
    if first.function.target.is_windows and name in _UNDERSCORED_ON_WINDOWS:
        return libm(f"_{name}", *(each.astype(FLOAT64) for each in values)).astype(first.dtype)
    return vector(
        [
            first.function.call(symbol, *(each.lane(n) for each in values), returns=first.dtype)
            for n in range(first.lanes)
        ]
    )


def sine(name: str, half_turns: float, x: Value) -> Value:
    """`sin(x + half_turns * pi)`. The argument is reduced in float64."""
    if x.dtype != FLOAT32:
        return libm(name, x)
    wide = x.astype(FLOAT64)
    shifted = multiply_add(wide, 1 / math.pi, half_turns) + 1.5 * 2**52
    turns = shifted - 1.5 * 2**52 - half_turns
    pi_high = 3373259426 / 2**30  # 32 bits, so that its multiples are exact
    rest = (wide - turns * pi_high - turns * 1.2154201013012384e-10).astype(FLOAT32)
    sign = shifted.bitcast(INT64).astype(INT32) << 31
    result = Variable((polynomial(rest * rest, _SINE) * rest).bitcast(INT32) ^ sign)
    with x.function.when((abs(x) > 2.0**20).any()):
        result.set(libm(name, x).bitcast(INT32))
    return result.get().bitcast(FLOAT32)


def binary_exponent(x: Value) -> Value:
    cell, exponents = stack_array(x.function, INT32, 1), []
    for number in range(x.lanes):
        x.function.call("frexp", x.lane(number).astype(FLOAT64), cell, returns=FLOAT64)
        exponents.append(cell.load())
    return vector(exponents)


def complex_libm(name: str, *operands: Value) -> Value:
    values = aligned(*operands)
    target = values[0].function.target
    own = _ON_WINDOWS if target.is_windows else _ON_ANDROID if "android" in target.triple else {}
    compute = own.get(name, partial(_each_lane, name))
    return compute(*(value.astype(COMPLEX128) for value in values)).astype(values[0].dtype)


def _log(z: Value) -> Value:
    x, y = (abs(part) for part in z.parts())
    large, small = where(x < y, y, x), where(x < y, x, y)
    ratio = where(small.eq(0), 0, small / large)  # so that no square overflows
    size = libm("log", large) + 0.5 * libm("log1p", ratio * ratio)
    return joined(where(is_infinite(z), math.inf, size), angle(z))


def _asin(z: Value) -> Value:
    """The arcsine and the arccosine add up to a real number."""
    return joined(real(_each_lane("asin", z)), -imaginary(_each_lane("acos", z)))


def _swapped(z: Value) -> Value:
    return joined(imaginary(z), real(z))


# Android has clog and cpow only from version 8.
_ON_ANDROID: dict[str, Callable[..., Value]] = {
    "log": _log,
    "pow": lambda z, exponent: _each_lane("exp", exponent * _log(z)),
}
# On their branch cuts, Microsoft's casin and casinh lose a part: casin(2) has no imaginary one.
_ON_WINDOWS: dict[str, Callable[..., Value]] = {
    "asin": _asin,
    "asinh": lambda z: _swapped(_asin(_swapped(z))),
}


def _each_lane(name: str, *values: Value) -> Value:
    given = [value.parts() for value in values]
    pairs = [
        _call(f"c{name}", [part.lane(number) for pair in given for part in pair])
        for number in range(values[0].lanes)
    ]
    return joined(*(vector([pair[side] for pair in pairs]) for side in range(2)))


def _call(symbol: str, given: list[Value]) -> list[Value]:
    """The parts of the result, from those of the operands, by the target's calling convention."""
    function = given[0].function
    target, builder = function.target, function.builder
    in_float_registers = target.word == INT64 or target.triple.endswith("eabihf")
    if in_float_registers and not target.is_windows:
        double = ir.DoubleType()
        signature = ir.FunctionType(ir.LiteralStructType([double] * 2), [double] * len(given))
        module = function.module
        callee = module.globals.get(symbol) or ir.Function(module, signature, symbol)
        pair = builder.call(callee, [part.llvm for part in given])
        return [Value(function, builder.extract_value(pair, side), FLOAT64) for side in range(2)]
    # The result's address comes first. Arm then passes the operands, and others their addresses.
    cells = stack_array(function, FLOAT64, 2 + len(given))
    if target.is_cortex_m:
        function.call(symbol, cells, *given)
    else:
        for number, part in enumerate(given, 2):
            cells[number] = part
        function.call(symbol, *(cells + start for start in range(0, 2 + len(given), 2)))
    return [cells[0], cells[1]]
