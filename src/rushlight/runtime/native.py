"""Object code linked into this process, and memory for it to work on."""

import ctypes
import mmap
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from rushlight.compiler.artifact import ALIGNMENT
from rushlight.errors import ExecutionError
from rushlight.runtime.linking import Image, link

_LARGE = 4 << 30
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


class Library:
    """Its code is unloaded when the last reference to it goes."""

    _addresses: Any

    def __init__(self, objects: Sequence[bytes], symbols: Iterable[str]) -> None:
        image = link(objects[0]) if len(objects) == 1 and sys.platform == "linux" else None
        mapped = _mapped(image) if image else None
        self._owner, self._addresses = mapped or _linked_by_llvm(objects, symbols)

    def address(self, symbol: str) -> int:
        return self._addresses[symbol]

    def function(self, symbol: str, parameters: int) -> Callable[..., int]:
        """A function of 64-bit words, which runs without the GIL."""
        return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * parameters)(
            self.address(symbol)
        )


def _mapped(image: Image) -> tuple[object, dict[str, int]] | None:
    """None if this process lacks a function that the image calls."""
    process = ctypes.CDLL(None, use_errno=True)
    memory = mmap.mmap(-1, len(image.code), mmap.MAP_PRIVATE)
    memory[:] = image.code
    for name, offset in image.imports.items():
        if not hasattr(process, name):
            return None
        memory[offset : offset + 8] = bytes(ctypes.cast(process[name], ctypes.c_void_p))
    start = address_of(memoryview(memory))
    # The pages are never writable and executable at once. They have never been executable before,
    # so Linux brings the instruction cache up to date with them, where the processor needs that.
    extent = ctypes.c_void_p(start), ctypes.c_size_t(len(memory))
    if process.mprotect(*extent, mmap.PROT_READ | mmap.PROT_EXEC):
        reason = os.strerror(ctypes.get_errno())
        raise ExecutionError(f"this system does not let Python run generated code: {reason}")
    return memory, {name: start + offset for name, offset in image.symbols.items()}


def _linked_by_llvm(objects: Iterable[bytes], symbols: Iterable[str]) -> tuple[object, Any]:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    builder = llvm.JITLibraryBuilder().add_current_process()
    for code in objects:
        builder.add_object_img(code)
    for symbol in symbols:
        builder.export_symbol(symbol)
    linker = llvm.create_lljit_compiler()  # a shared one would leak with each unload
    return linker, builder.link(linker, "rushlight")


def allocate(size: int, purpose: str) -> np.ndarray:
    """Aligned zero bytes, which cost nothing until they are touched."""
    try:
        if size > _LARGE:  # an upper bound that calls may never reach, so promise no memory for it
            return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE), np.uint8)
        block = np.zeros(size + ALIGNMENT, np.uint8)
    except MemoryError, OSError, OverflowError, ValueError:
        raise ExecutionError(f"cannot allocate {size:,} bytes for {purpose}") from None
    return block[-block.ctypes.data % ALIGNMENT :][:size]


def release(array: np.ndarray) -> None:
    """Set bytes from `allocate` to zero. On Linux, they then cost nothing again."""
    head = -address_of(array) % mmap.PAGESIZE
    pages = max(array.size - head, 0) // mmap.PAGESIZE * mmap.PAGESIZE
    extent = ctypes.c_void_p(address_of(array) + head), ctypes.c_size_t(pages)
    if sys.platform == "linux" and ctypes.CDLL(None).madvise(*extent, mmap.MADV_DONTNEED) == 0:
        array[:head] = array[head + pages :] = 0
    else:
        array[:] = 0


def address_of(data: np.ndarray | memoryview) -> int:
    return np.asarray(data).ctypes.data
