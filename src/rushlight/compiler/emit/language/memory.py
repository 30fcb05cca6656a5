"""Pointers and local variables."""

from __future__ import annotations

from typing import TYPE_CHECKING

from llvmlite import ir

from rushlight.compiler.dtypes import BOOL, INT32, UINT8, DType, real_type
from rushlight.compiler.emit.language.values import Operand, Value, llvm_constant, llvm_type

if TYPE_CHECKING:
    from rushlight.compiler.emit.language.function import Function

POINTER = ir.PointerType()


class Pointer:
    """The address of elements of one type. Tables hold addresses as integers."""

    def __init__(self, function: Function, llvm: ir.Value, dtype: DType) -> None:
        self.function = function
        self.llvm = llvm
        self.dtype = dtype
        self._stored = UINT8 if dtype == BOOL else dtype
        self._alignment = real_type(dtype).itemsize

    @staticmethod
    def at(address: Value, dtype: DType) -> Pointer:
        function = address.function
        return Pointer(function, function.builder.inttoptr(address.llvm, POINTER), dtype)

    def address(self) -> Value:
        word = self.function.target.word
        return Value(
            self.function, self.function.builder.ptrtoint(self.llvm, llvm_type(word)), word
        )

    def cast(self, dtype: DType) -> Pointer:
        return Pointer(self.function, self.llvm, dtype)

    def __add__(self, elements: Value | int) -> Pointer:
        if isinstance(elements, int) and elements == 0:
            return self
        step = self.function.word(elements).llvm
        moved = self.function.builder.gep(self.llvm, [step], source_etype=llvm_type(self._stored))
        return Pointer(self.function, moved, self.dtype)

    def load(self, lanes: int = 1) -> Value:
        kind = llvm_type(self._stored, lanes)
        loaded = self.function.builder.load(self.llvm, typ=kind, align=self._alignment)
        return Value(self.function, loaded, self._stored, lanes).astype(self.dtype)

    def store(self, value: Operand) -> None:
        stored = self.function.value(value, self.dtype).astype(self._stored)
        self.function.builder.store(stored.llvm, self.llvm, align=self._alignment)

    def __getitem__(self, position: Value | int) -> Value:
        return (self + position).load()

    def __setitem__(self, position: Value | int, value: Operand) -> None:
        (self + position).store(value)

    def move_from(self, source: Pointer, size: int) -> None:
        """Copy bytes, which may overlap."""
        size_in_words, volatile = self.function.word(size), self.function.constant(False, BOOL)
        name = f"llvm.memmove.p0.p0.i{8 * size_in_words.dtype.itemsize}"
        self.function.call(name, self, source, size_in_words, volatile)

    def prefetch(self, near: bool = True) -> None:
        """Start to fetch this line, to the first cache or the second. Any address is safe."""
        options = (self.function.constant(each, INT32) for each in (0, 2 + near, 1))
        self.function.call("llvm.prefetch.p0", self, *options)

    def atomic_load(self) -> Value:
        kind, size = llvm_type(self.dtype), self.dtype.itemsize
        loaded = self.function.builder.load_atomic(self.llvm, "seq_cst", size, typ=kind)
        return Value(self.function, loaded, self.dtype)

    def atomic(self, operation: str, value: Operand) -> Value:
        """Apply "xchg", "add" or "sub", and return what was there before."""
        operand = self.function.value(value, self.dtype)
        builder = self.function.builder
        return operand.like(builder.atomic_rmw(operation, self.llvm, operand.llvm, "seq_cst"))

    def compare_and_swap(self, expected: Value, value: Value) -> Value:
        """Whether the swap happened."""
        builder = self.function.builder
        outcome = builder.cmpxchg(self.llvm, expected.llvm, value.llvm, "seq_cst")
        return Value(self.function, builder.extract_value(outcome, 1), BOOL)


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, initial: Value) -> None:
        self._function = initial.function
        self._dtype, self.lanes = initial.dtype, initial.lanes
        self._cell = self._function.frame.alloca(initial.llvm.type)
        self.set(initial)

    def get(self) -> Value:
        loaded = self._function.builder.load(self._cell)
        return Value(self._function, loaded, self._dtype, self.lanes)

    def set(self, value: Operand) -> None:
        stored = self._function.value(value, self._dtype).broadcast(self.lanes)
        self._function.builder.store(stored.llvm, self._cell)


def stack_array(function: Function, dtype: DType, count: int) -> Pointer:
    cell = function.frame.alloca(llvm_type(dtype), llvm_constant(count, INT32))
    cell.align = function.target.alignment
    cell.type = POINTER
    return Pointer(function, cell, dtype)


def constant_bytes(
    module: ir.Module, name: str, contents: bytes, section: str = ""
) -> ir.GlobalVariable:
    """Bytes that only this module can name. In the section of code, they can be called."""
    kind = ir.ArrayType(ir.IntType(8), len(contents))
    data = ir.GlobalVariable(module, kind, module.get_unique_name(name))
    data.initializer, data.global_constant = kind(bytearray(contents)), True
    data.linkage, data.section, data.type = "internal", section, POINTER
    return data
