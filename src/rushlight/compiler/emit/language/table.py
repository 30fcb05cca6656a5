"""The code for each primitive that has no definition."""

from collections.abc import Callable
from functools import partial

from rushlight.compiler.emit.language import halves, libm, rounding, values
from rushlight.compiler.emit.language.values import Value, arithmetic, comparison, intrinsic
from rushlight.compiler.graph import primitives, quantization
from rushlight.compiler.graph.primitives import Primitive, complexes, maths

_RELATIONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}

CODE: dict[Primitive, Callable[..., Value]] = {
    primitives.add: arithmetic("fadd", "add"),
    primitives.sub: arithmetic("fsub", "sub"),
    primitives.mul: arithmetic("fmul", "mul"),
    primitives.div: arithmetic("fdiv", "sdiv", "udiv"),
    primitives.rem: arithmetic("frem", "srem", "urem"),
    primitives.and_: arithmetic("", "and_"),
    primitives.or_: arithmetic("", "or_"),
    primitives.xor: arithmetic("", "xor"),
    primitives.shift_left: arithmetic("", "shl"),
    primitives.shift_right: arithmetic("", "ashr", "lshr"),
    primitives.neg: values.negated,
    primitives.absolute: values.absolute,
    primitives.invert: lambda value: value ^ -1,
    **{each: comparison(_RELATIONS[each.name]) for each in primitives.COMPARISONS},
    **{each: partial(intrinsic, each.name) for each in primitives.ROUNDINGS},
    primitives.copysign: partial(intrinsic, "copysign"),
    primitives.where: values.where,
    primitives.multiply_add: values.multiply_add,
    primitives.convert: halves.convert,
    primitives.bitcast: Value.bitcast,
    primitives.binary_exponent: libm.binary_exponent,
    primitives.libm: libm.libm,
    maths.sqrt: partial(intrinsic, "sqrt"),
    maths.sin: partial(libm.sine, "sin", 0.0),
    maths.cos: partial(libm.sine, "cos", 0.5),
    complexes.joined: values.joined,
    complexes.from_library: libm.complex_libm,
    quantization.narrow: rounding.narrow,
    quantization.narrow_number: rounding.narrow_number,
}
