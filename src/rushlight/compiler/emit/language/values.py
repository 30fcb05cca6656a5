"""Typed scalars and vectors, as LLVM's instructions.

A complex number is one element, so it moves like any other; only its arithmetic looks at its parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from llvmlite import ir

from rushlight.compiler.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    DType,
    complex_type,
    converted,
    extremes,
    is_complex,
    is_float,
    is_half,
    is_signed,
    real_type,
)
from rushlight.compiler.graph.primitives import Primitive, language
from rushlight.compiler.graph.primitives.language import aligned

if TYPE_CHECKING:
    from rushlight.compiler.emit.language.function import Function

type Operand = Value | float


@cache
def llvm_type(dtype: DType, lanes: int = 1) -> ir.Type:
    """16-bit floats and complex numbers are held as their bits: few targets compute on them."""
    if lanes > 1:
        return ir.VectorType(llvm_type(dtype), lanes)
    if dtype in (FLOAT32, FLOAT64):
        return ir.FloatType() if dtype == FLOAT32 else ir.DoubleType()
    return ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)


@lru_cache(maxsize=4096, typed=True)
def _llvm_constant(number: float, text: str, dtype: DType, lanes: int) -> ir.Constant:
    # `text` keeps -0.0 apart from 0.0 in the cache.
    if lanes > 1:
        return ir.Constant(llvm_type(dtype, lanes), [llvm_constant(number, dtype)] * lanes)
    value = converted(number, dtype)
    if is_complex(dtype):
        return ir.Constant(llvm_type(dtype), int.from_bytes(value.tobytes(), "little", signed=True))
    return ir.Constant(llvm_type(dtype), (value.view("i2") if is_half(dtype) else value).item())


def llvm_constant(number: float, dtype: DType, lanes: int = 1) -> ir.Constant:
    return _llvm_constant(number, str(number), dtype, lanes)


def arithmetic(floating: str, signed: str, unsigned: str = "") -> Callable[..., Value]:
    def operate(left: Operand, right: Operand) -> Value:
        a, b = aligned(left, right)
        if is_complex(a.dtype):
            return _complex_arithmetic(floating, a, b)
        name = floating if is_float(a.dtype) else signed if is_signed(a.dtype) else unsigned
        return a.like(getattr(a.function.builder, name or signed)(a.llvm, b.llvm))

    return operate


def comparison(relation: str) -> Callable[..., Value]:
    def compare(left: Value, right: Operand) -> Value:
        a, b = aligned(left, right)
        builder = a.function.builder
        if is_complex(a.dtype):
            real, imaginary = map(compare, a.parts(), b.parts(), strict=True)
            assert relation in ("==", "!="), "complex numbers have no order"
            return real & imaginary if relation == "==" else real | imaginary
        if is_float(a.dtype):
            emit = builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered
        else:
            emit = builder.icmp_signed if is_signed(a.dtype) else builder.icmp_unsigned
        return a.like(emit(relation, a.llvm, b.llvm), BOOL)

    return compare


class Value(language.Value):
    function: Function

    __slots__ = ("dtype", "function", "lanes", "literal", "llvm")

    def __init__(
        self,
        function: Function,
        llvm: ir.Value,
        dtype: DType,
        lanes: int = 1,
        literal: float | None = None,
    ) -> None:
        self.function = function
        self.llvm = llvm
        self.dtype = dtype
        self.lanes = lanes
        self.literal = literal

    def like(self, llvm: ir.Value, dtype: DType | None = None) -> Value:
        return Value(self.function, llvm, self.dtype if dtype is None else dtype, self.lanes)

    def apply(self, operation: Primitive, *operands: Any) -> Value:
        return self.function.code_for(operation)(*operands)

    def parts(self) -> tuple[Value, Value]:
        floats = _unpaired(self)
        return floats.pick(range(0, floats.lanes, 2)), floats.pick(range(1, floats.lanes, 2))

    def bitcast(self, dtype: DType) -> Value:
        target = llvm_type(dtype, self.lanes)
        return self.like(self.function.builder.bitcast(self.llvm, target), dtype)

    def astype(self, dtype: DType) -> Value:
        """Convert as C does. 16-bit floats go through `halves.convert`."""
        if dtype == self.dtype:
            return self
        if dtype == BOOL:
            return self.ne(0)
        if is_complex(self.dtype):
            if is_complex(dtype):
                return _paired(_unpaired(self).astype(real_type(dtype)))
            return self.parts()[0].astype(dtype)
        if is_complex(dtype):
            return joined(self.astype(real_type(dtype)), 0.0)
        builder, target = self.function.builder, llvm_type(dtype, self.lanes)
        widens = self.dtype == BOOL or dtype.itemsize > self.dtype.itemsize
        if is_float(self.dtype) and not is_float(dtype):
            return self._truncated(INT32 if dtype.itemsize < 4 or dtype == INT32 else INT64, dtype)
        if is_float(self.dtype):
            emit = builder.fpext if widens else builder.fptrunc
        elif is_float(dtype):
            emit = builder.sitofp if is_signed(self.dtype) else builder.uitofp
        elif widens:
            emit = builder.sext if is_signed(self.dtype) else builder.zext
        else:
            emit = builder.trunc
        return self.like(emit(self.llvm, target), dtype)

    def _truncated(self, through: DType, dtype: DType) -> Value:
        # LLVM leaves a float out of range undefined; this gives what x86 gives PyTorch.
        least = extremes(through)[0]
        whole = self.function.builder.fptosi(self.llvm, llvm_type(through, self.lanes))
        return where(abs(self) < -float(least), self.like(whole, through), least).astype(dtype)

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, "vectors of different lengths"
        if self.literal is not None:
            return self.function.constant(self.literal, self.dtype, lanes)
        empty = ir.Constant(llvm_type(self.dtype, lanes), ir.Undefined)
        first = self.function.builder.insert_element(empty, self.llvm, llvm_constant(0, INT32))
        spread = self.function.builder.shuffle_vector(first, empty, llvm_constant(0, INT32, lanes))
        return Value(self.function, spread, self.dtype, lanes)

    def lane(self, number: int) -> Value:
        if self.lanes == 1:
            return self
        element = self.function.builder.extract_element(self.llvm, llvm_constant(number, INT32))
        return Value(self.function, element, self.dtype)

    def pick(self, numbers: Sequence[int]) -> Value:
        """The given lanes, as a vector."""
        if len(numbers) == 1:
            return self.lane(numbers[0])
        return mixed(self, self, numbers)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes into a scalar."""
        if self.lanes == 1:
            return self
        half = 1 << (self.lanes - 1).bit_length() - 1
        low, high = self.pick(range(half)), self.pick(range(half, self.lanes))
        if low.lanes == high.lanes:
            return combine(low, high).fold(combine)
        return combine(low.fold(combine), high.fold(combine))

    def opaque(self) -> Value:
        """The same value, but LLVM's loop passes cannot see how it was computed."""
        builder = self.function.builder
        frozen = ir.Instruction(builder.block, self.llvm.type, "freeze", [self.llvm])
        builder.block.instructions.append(frozen)
        builder.position_at_end(builder.block)
        return self.like(frozen)

    def any(self) -> Value:
        return self if self.lanes == 1 else intrinsic("vector.reduce.or", self, scalar=True)


def negated(value: Value) -> Value:
    if is_float(value.dtype):
        return value.like(value.function.builder.fneg(value.llvm))
    return _paired(-_unpaired(value)) if is_complex(value.dtype) else 0 - value


def absolute(value: Value) -> Value:
    return intrinsic("fabs", value) if is_float(value.dtype) else where(value < 0, -value, value)


def vector(elements: Sequence[Value]) -> Value:
    first = elements[0]
    if len(elements) == 1:
        return first
    result = ir.Constant(llvm_type(first.dtype, len(elements)), ir.Undefined)
    for number, element in enumerate(elements):
        position = llvm_constant(number, INT32)
        result = first.function.builder.insert_element(result, element.llvm, position)
    return Value(first.function, result, first.dtype, len(elements))


def mixed(first: Value, second: Value, numbers: Sequence[int]) -> Value:
    """The given lanes of two vectors, counting on from the first into the second."""
    mask = ir.Constant(llvm_type(INT32, len(numbers)), list(numbers))
    picked = first.function.builder.shuffle_vector(first.llvm, second.llvm, mask)
    return Value(first.function, picked, first.dtype, len(numbers))


def _unpaired(z: Value) -> Value:
    """Complex numbers as twice as many lanes of floats, in the order of memory."""
    dtype, lanes = real_type(z.dtype), 2 * z.lanes
    floats = z.function.builder.bitcast(z.llvm, llvm_type(dtype, lanes))
    return Value(z.function, floats, dtype, lanes)


def _paired(floats: Value) -> Value:
    dtype, lanes = complex_type(floats.dtype), floats.lanes // 2
    numbers = floats.function.builder.bitcast(floats.llvm, llvm_type(dtype, lanes))
    return Value(floats.function, numbers, dtype, lanes)


def joined(real: Operand, imaginary: Operand) -> Value:
    x, y = aligned(real, imaginary)
    if x.lanes == 1:
        return _paired(vector([x, y]))
    order = [lane + side * x.lanes for lane in range(x.lanes) for side in range(2)]
    return _paired(mixed(x, y, order))


def _complex_arithmetic(instruction: str, left: Value, right: Value) -> Value:
    if instruction in ("fadd", "fsub"):
        return _paired(arithmetic(instruction, "")(_unpaired(left), _unpaired(right)))
    (a, b), (c, d) = left.parts(), right.parts()
    if instruction == "fmul":
        return joined(a * c - b * d, a * d + b * c)
    assert instruction == "fdiv", "complex numbers have no such operator"
    # Smith's method: dividing through by the larger part keeps squares from overflowing.
    level = abs(c) >= abs(d)
    large, small = where(level, c, d), where(level, d, c)
    ratio = small / large
    size = large + small * ratio
    real = where(level, a + b * ratio, a * ratio + b) / size
    imaginary = where(level, b - a * ratio, b * ratio - a) / size
    return where(right.eq(0), joined(a / 0.0, b / 0.0), joined(real, imaginary))


def intrinsic(name: str, *operands: Operand, scalar: bool = False) -> Value:
    """Call one of LLVM's intrinsics that is overloaded on its operands' type."""
    values = aligned(*operands)
    first = values[0]
    if name == "copysign" and first.dtype == FLOAT64:
        # Before a narrowing to float16, LLVM's own becomes a call that the C library lacks.
        sign = values[1].bitcast(INT64) & -(1 << 63)
        return (abs(first).bitcast(INT64) | sign).bitcast(FLOAT64)
    element = llvm_type(first.dtype).intrinsic_name
    suffix = element if first.lanes == 1 else f"v{first.lanes}{element}"
    lanes = 1 if scalar else first.lanes
    return first.function.call(f"llvm.{name}.{suffix}", *values, returns=first.dtype, lanes=lanes)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    a, b = aligned(if_true, if_false)
    a, b = (each.broadcast(max(a.lanes, condition.lanes)) for each in (a, b))
    return a.like(a.function.builder.select(condition.llvm, a.llvm, b.llvm))


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, in one instruction where the target has it."""
    x, y, z = aligned(a, b, c)
    return intrinsic("fmuladd", x, y, z) if is_float(x.dtype) else x * y + z
