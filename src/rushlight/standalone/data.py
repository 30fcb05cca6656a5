"""Read-only bytes in an object of their own. They bypass LLVM's text, which would take minutes."""

import hashlib

from llvmlite import ir

from rushlight.compiler.artifact import ALIGNMENT
from rushlight.compiler.dtypes import UINT8
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import POINTER, Pointer
from rushlight.compiler.emit.objects import new_module, object_code
from rushlight.compiler.target import Target

_BYTE = ir.IntType(8)


class Data:
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._contents: dict[str, bytes | memoryview] = {}

    @property
    def size(self) -> int:
        return sum(map(len, self._contents.values()))

    def pointer(self, function: Function, name: str, contents: bytes | memoryview) -> Pointer:
        symbol = self._prefix + name
        self._contents[symbol] = contents
        declared = ir.GlobalVariable(function.module, _BYTE, symbol)
        declared.global_constant, declared.linkage, declared.type = True, "external", POINTER
        return Pointer(function, declared, UINT8)

    def object_code(self, target: Target) -> bytearray:
        """Each array is compiled as a marker and zeros, and then overwritten."""
        module, markers = new_module(target), {}
        has_own_sections = not (target.is_windows or "apple" in target.triple)
        for symbol, contents in self._contents.items():
            marker = markers[symbol] = hashlib.sha256(symbol.encode()).digest()[:16]
            kinds = [ir.ArrayType(_BYTE, n) for n in (16, max(len(contents) - 16, 0))]
            value = ir.Constant.literal_struct([kinds[0](bytearray(marker)), kinds[1](None)])
            defined = ir.GlobalVariable(module, value.type, symbol)
            defined.initializer, defined.global_constant = value, True
            defined.linkage, defined.align = "hidden", ALIGNMENT
            if has_own_sections:  # so that a linker can drop the ones never used
                defined.section = f".rodata.{symbol}"
        code = bytearray(object_code(module, target))
        starts = {symbol: code.index(marker) for symbol, marker in markers.items()}
        for symbol, contents in self._contents.items():
            start = starts[symbol]
            memoryview(code)[start : start + len(contents)] = memoryview(contents)
        return code
