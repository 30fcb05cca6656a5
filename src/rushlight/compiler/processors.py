"""A record for each processor, and which of them this machine can run."""

from rushlight.compiler.host import host_features
from rushlight.compiler.machine import Machine
from rushlight.compiler.target import Dot, Target, architecture_of
from rushlight.errors import InputError
from rushlight.system import host_triple


def _triple(architecture: str) -> str:
    host = host_triple()
    return host if architecture_of(host) == architecture else f"{architecture}-unknown-linux-gnu"


def _pairs(intrinsic: str | None) -> tuple[Dot, ...]:
    """Without VNNI, x86's byte products saturate. Widened to 16 bits, they are exact."""
    return (Dot(intrinsic, 2, "int16", "int16", accumulates=False),)


def _bytes(intrinsic: str, widening: str) -> Dot:
    return Dot(intrinsic, 4, "uint8", "int8", accumulates=False, widening=widening)


def _vnni(bits: int) -> tuple[Dot, ...]:
    return (Dot(f"llvm.x86.avx512.vpdpbusd.{bits}", 4, "uint8", "int8"),)


def _extended(target: Target, name: str, feature: str, dots: tuple[Dot, ...]) -> Target:
    features = (*target.features, feature)
    return target._replace(name=name, features=features, dots=dots, nibble_dot=None)


_SMALL_CACHE = Machine(cache_bytes=256 << 10)
_MICROCONTROLLER = Machine(
    cache_bytes=1 << 30,  # there is none to divide the weights for
    prefetch_bytes=0,
    weight_growth=1,
    packs_bytes=False,
    has_slow_loops=True,
    prefers_small_code=True,
    spares_memory=True,
)
_WIDENED = (Dot(None, 1, "int16", "int16", accumulates=False),)

_AVX2 = Target(
    name="avx2",
    triple=_triple("x86_64"),
    cpu="x86-64-v3",
    features=("avx2", "fma", "bmi", "bmi2", "f16c", "lzcnt", "movbe"),
    lanes=8,
    registers=16,
    machine=Machine(skips_zeros=True),
    dots=_pairs("llvm.x86.avx2.pmadd.wd"),
    nibble_dot=_bytes("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
)
_AVX512 = Target(
    name="avx512",
    triple=_triple("x86_64"),
    cpu="x86-64-v4",
    features=(*_AVX2.features, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"),
    lanes=16,
    registers=32,
    machine=Machine(cache_bytes=1 << 20, skips_zeros=True),
    dots=_pairs("llvm.x86.avx512.pmaddw.d.512"),
    nibble_dot=_bytes("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
)
_NEON = Target(
    name="neon",
    triple=_triple("aarch64"),
    cpu="generic",
    features=(),
    lanes=4,
    registers=32,
    machine=_SMALL_CACHE,
    dots=_WIDENED,
)
_BASELINE = Target(
    name="baseline",
    triple=host_triple(),
    cpu="",
    features=(),
    lanes=4,
    registers=14,  # without a fused multiply-add, each product takes a register of its own
    machine=_SMALL_CACHE,
    dots=_pairs(None),
)
_SDOT = Dot("llvm.aarch64.neon.sdot.v4i32.v16i8", 4, "int8", "int8")
_SMMLA = Dot("llvm.aarch64.neon.smmla.v4i32.v16i8", 8, "int8", "int8", rows=2)
_NEON_DOT = _extended(_NEON, "neon-dot", "dotprod", (_SDOT,))

# Fastest first: a load takes the first whose features its processor has.
TARGETS = {
    target.name: target
    for target in (
        _extended(_AVX512, "avx512-vnni", "avx512vnni", _vnni(512)),
        _AVX512,
        _extended(_AVX2, "avx2-vnni", "avxvnni", _vnni(256)),
        _AVX2,
        _extended(_NEON_DOT, "neon-i8mm", "i8mm", (_SMMLA, _SDOT)),
        _NEON_DOT,
        _NEON,
        _BASELINE,
    )
}


# Only built libraries run on these.
RV64 = Target(
    name="scalar",
    triple="riscv64-unknown-linux-gnu",
    cpu="generic-rv64",
    features=("m", "a", "f", "d", "c"),
    lanes=1,
    registers=30,
    machine=_SMALL_CACHE,
    dots=_WIDENED,
    abi="lp64d",
)
RVV = RV64._replace(name="rvv", features=(*RV64.features, "v"), lanes=4)

WASM = Target(
    name="simd",
    triple="wasm32-unknown-unknown",
    cpu="mvp",
    features=("simd128", "bulk-memory", "nontrapping-fptoint", "sign-ext"),
    lanes=4,
    registers=11,  # V8 loads a whole step before it multiplies, and x86 has sixteen in all
    machine=_SMALL_CACHE,
    dots=(Dot("llvm.wasm.dot", 2, "int16", "int16", accumulates=False),),
    threaded=False,
)
WASM_RELAXED = WASM._replace(name="relaxed-simd", features=(*WASM.features, "relaxed-simd"))

_SMLAD = Dot("llvm.arm.smlad", 4, "int16", "int16", scalar_sums=5, by_words=True)
_VMLADAVA = Dot("llvm.arm.mve.vmldava.v16i8", 16, "int8", "int8", scalar_sums=4)

CORTEX_M4 = Target(
    name="hard",
    triple="thumbv7em-unknown-none-eabihf",
    cpu="cortex-m4",
    features=(),
    lanes=1,
    registers=28,
    machine=_MICROCONTROLLER,
    dots=(_SMLAD,),
    threaded=False,
    # One rounding in a multiply-add gives the answers of the hosts.
    llvm_options=("-slowfpvfmx",),
)
# Not every Cortex-M7 has double precision.
CORTEX_M7 = CORTEX_M4._replace(cpu="cortex-m7", llvm_options=(*CORTEX_M4.llvm_options, "-fp64"))
CORTEX_M33 = CORTEX_M4._replace(triple="thumbv8m.main-unknown-none-eabihf", cpu="cortex-m33")
CORTEX_M55 = CORTEX_M4._replace(
    triple="thumbv8.1m.main-unknown-none-eabihf",
    cpu="cortex-m55",
    lanes=4,
    registers=8,
    dots=(_VMLADAVA,),
)
RV32 = CORTEX_M4._replace(
    name="imac",
    triple="riscv32-unknown-none-elf",
    cpu="generic-rv32",
    features=("m", "a", "c"),
    registers=22,
    dots=_WIDENED,
    abi="ilp32",
    # Otherwise all of a tile's products are made before any is added, and they spill.
    llvm_options=("+disable-latency-sched-heuristic",),
)
RV32_FLOAT = RV32._replace(name="imafc", features=(*RV32.features, "f"), abi="ilp32f")


def host_targets() -> list[Target]:
    """The targets that this processor can run, fastest first."""
    architecture = architecture_of(host_triple())
    reported = host_features(architecture)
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
