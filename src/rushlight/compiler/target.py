"""What the compiler knows about a processor."""

from typing import NamedTuple

import llvmlite.binding as llvm

from rushlight.errors import InputError


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str
    """LLVM's name for the instruction set."""
    features: tuple[str, ...]
    """What a host must report to run this target's code."""
    lanes: int
    """float32 values in a vector register."""
    registers: int
    """Vector registers free for a tile and its operands."""
    cache_bytes: int
    """The cache that each core has to itself, on the smaller processors of the kind."""

    def lanes_of(self, itemsize: int) -> int:
        return self.lanes * 4 // max(itemsize, 4)

    @property
    def architecture(self) -> str:
        return _architecture(self.triple)


def _architecture(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")


def _triple(architecture: str) -> str:
    host = llvm.get_process_triple()
    return host if _architecture(host) == architecture else f"{architecture}-unknown-linux-gnu"


_AVX2 = ("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

TARGETS = {
    target.name: target
    for target in (
        Target("avx512", _triple("x86_64"), "x86-64-v4", _AVX512, 16, 32, 1 << 20),
        Target("avx2", _triple("x86_64"), "x86-64-v3", _AVX2, 8, 16, 512 << 10),
        Target("neon", _triple("aarch64"), "generic", (), 4, 32, 256 << 10),
        # Without a fused multiply-add, each product takes a register of its own.
        Target("baseline", llvm.get_process_triple(), "", (), 4, 14, 256 << 10),
    )
}


def host_targets() -> list[Target]:
    """The targets that this processor can run, fastest first."""
    architecture = _architecture(llvm.get_process_triple())
    reported = llvm.get_host_cpu_features() if architecture == "x86_64" else {}
    return [
        target
        for target in TARGETS.values()
        if target.architecture == architecture and all(map(reported.get, target.features))
    ]


def host_target(name: str | None = None) -> Target:
    runnable = {target.name: target for target in host_targets()}
    if name is None:
        return next(iter(runnable.values()))
    if name not in runnable:
        raise InputError(f"this processor runs the targets {', '.join(runnable)}, not {name!r}")
    return runnable[name]
