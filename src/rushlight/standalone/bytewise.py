"""Clearing and copying memory, in whatever way is best on the target."""

from rushlight.compiler.dtypes import BOOL, UINT8
from rushlight.compiler.emit.language.memory import Pointer
from rushlight.compiler.emit.language.values import Value


def clear(memory: Pointer, size: Value | int) -> None:
    _call("memset.p0", memory, memory.function.constant(0, UINT8), size)


def copy(to: Pointer, source: Pointer, size: Value | int) -> None:
    _call("memcpy.p0.p0", to, source, size)


def _call(intrinsic: str, to: Pointer, source: Pointer | Value, size: Value | int) -> None:
    function = to.function
    name, is_volatile = f"llvm.{intrinsic}.i{8 * function.target.word.itemsize}", False
    function.call(name, to, source, function.word(size), function.constant(is_volatile, BOOL))
