"""Object code linked into this process, and memory for it to work on."""

import ctypes
import mmap
import sys
from collections.abc import Callable, Iterable

import llvmlite.binding as llvm
import numpy as np

from rushlight.compiler.artifact import ALIGNMENT
from rushlight.errors import ExecutionError

_LARGE = 4 << 30
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class Library:
    """Its code is unloaded when the last reference to it goes."""

    def __init__(self, objects: Iterable[bytes], symbols: Iterable[str]) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._linker = llvm.create_lljit_compiler()  # a shared one would leak with each unload
        self._linked = builder.link(self._linker, "rushlight")

    def address(self, symbol: str) -> int:
        return self._linked[symbol]

    def function(self, symbol: str, parameters: int) -> Callable[..., int]:
        """A function of 64-bit words, which runs without the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(
            self.address(symbol)
        )


def allocate(size: int, purpose: str) -> np.ndarray:
    """Aligned zero bytes, which cost nothing until they are touched."""
    try:
        if size > _LARGE:  # an upper bound that calls may never reach, so promise no memory for it
            return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
        block = np.zeros(size + ALIGNMENT, np.uint8)
    except (MemoryError, OSError, OverflowError, ValueError):
        raise ExecutionError(f"cannot allocate {size:,} bytes for {purpose}") from None
    return block[-block.ctypes.data % ALIGNMENT :][:size]


def address_of(data: np.ndarray | memoryview) -> int:
    return np.asarray(data).ctypes.data
