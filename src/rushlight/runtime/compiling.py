"""Memory around a compile, which makes millions of objects and then needs none of them."""

import ctypes
import gc
import mmap
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from rushlight import system
from rushlight.compiler.artifact import Artifact
from rushlight.compiler.graph.index import forget_results
from rushlight.runtime.threads import support_library

_THRESHOLDS = 50_000, 1000
"""Collections are rare, and leave the compiler's objects in the young generations."""
_LARGE_WEIGHTS = 32 << 20
_LLVM_CODE = re.compile(rb"^(\w+)-(\w+) r-xp .*/(?:libllvmlite|libLLVM)[^/\n]*$", re.MULTILINE)


def compile_frugally(build: Callable[[], Artifact]) -> Artifact:
    """Collect little while compiling, and give memory back before the weights need it."""
    usual = gc.get_threshold()
    is_first = 0 < usual[0] < _THRESHOLDS[0]  # Another thread may be compiling too.
    if is_first:
        gc.set_threshold(*_THRESHOLDS)
    try:
        support_library()  # It may need compiling too, which would bring LLVM back.
        artifact = build()
    finally:
        forget_results()
        if is_first:
            gc.collect(1)
            gc.set_threshold(*usual)
    if artifact.weight_bytes > _LARGE_WEIGHTS:
        _release_llvm()
    return artifact


def _release_llvm() -> None:
    """Drop its freed heap and its code, on Linux with glibc. The code is read again if needed."""
    with suppress(OSError, AttributeError):
        for span in _LLVM_CODE.findall(Path("/proc/self/maps").read_bytes()):
            start, end = (int(each, 16) for each in span)
            extent = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            system.c_library().madvise(*extent, mmap.MADV_DONTNEED)
        system.c_library().malloc_trim(0)
