"""Where processors report their features, and which of them this one has."""

import ctypes
from collections.abc import Mapping
from functools import cache

from rushlight import system

# The leaf, subleaf, register and bit of CPUID that report each feature.
CPUID = {
    "fma": (1, 0, 2, 12),
    "movbe": (1, 0, 2, 22),
    "f16c": (1, 0, 2, 29),
    "bmi": (7, 0, 1, 3),
    "avx2": (7, 0, 1, 5),
    "bmi2": (7, 0, 1, 8),
    "avx512f": (7, 0, 1, 16),
    "avx512dq": (7, 0, 1, 17),
    "avx512cd": (7, 0, 1, 28),
    "avx512bw": (7, 0, 1, 30),
    "avx512vl": (7, 0, 1, 31),
    "avx512vnni": (7, 0, 2, 11),
    "avxvnni": (7, 1, 0, 4),
    "lzcnt": (0x8000_0001, 0, 2, 5),
}
# The entry of Linux's auxiliary vector, and its bit. LLVM does not report these in full.
HWCAP = {"aarch64": {"dotprod": (16, 20), "i8mm": (26, 13)}, "riscv64": {"v": (16, 21)}}
SYSCTL = {"dotprod": "hw.optional.arm.FEAT_DotProd", "i8mm": "hw.optional.arm.FEAT_I8MM"}
_GLIBC_LEAVES = {(1, 0): 0, (7, 0): 1, (0x8000_0001, 0): 2, (7, 1): 6}


@cache
def host_features(architecture: str) -> Mapping[str, bool]:
    if architecture == "x86_64":
        return _x86_features()
    if system.IS_MACOS:  # Every Arm Mac has dot products, though macOS 11 does not say so.
        return {name: bool(system.sysctl(key)) for name, key in SYSCTL.items()} | {"dotprod": True}
    read, bits = system.c_library().getauxval, HWCAP[architecture]
    return {name: bool(read(entry) >> bit & 1) for name, (entry, bit) in bits.items()}


def _x86_features() -> Mapping[str, bool]:
    read_leaf = getattr(system.c_library(), "__x86_get_cpuid_feature_leaf", None)  # glibc 2.33
    if read_leaf is None:
        import llvmlite.binding as llvm  # it is slow to load

        return llvm.get_host_cpu_features()
    # Four registers as the processor gives them, then four with only what the system can use.
    read_leaf.restype = ctypes.POINTER(ctypes.c_uint32)
    return {
        name: bool(read_leaf(_GLIBC_LEAVES[leaf, subleaf])[4 + register] >> bit & 1)
        for name, (leaf, subleaf, register, bit) in CPUID.items()
    }
