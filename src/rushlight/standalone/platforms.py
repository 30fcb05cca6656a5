"""The devices that a library can be built for."""

from collections.abc import Sequence

from rushlight.compiler import processors
from rushlight.compiler.emit import coff
from rushlight.compiler.processors import TARGETS
from rushlight.compiler.target import Target
from rushlight.errors import InputError
from rushlight.standalone.library import Package, Platform
from rushlight.standalone.microcontrollers import MICROCONTROLLERS
from rushlight.standalone.native import android_files, linux_files, macos_files, static_files
from rushlight.standalone.web import web_files
from rushlight.standalone.windows import windows_files


def _levels(architecture: str, *first: str) -> tuple[str, ...]:
    """The default is the first. The others follow from the least capable up."""
    own = (name for name, each in reversed(TARGETS.items()) if each.architecture == architecture)
    return (*first, *(name for name in own if name not in (*first, "baseline")))


_X86, _ARM = _levels("x86_64", "avx2", "baseline"), _levels("aarch64", "neon")
_APPLE = [level for level in _levels("aarch64", "neon-dot") if level != "neon"]


def _hosted(
    name: str, summary: str, triple: str, package: Package, levels: Sequence[str] = ()
) -> Platform:
    """An operating system on x86-64 or Arm, by default with all of the architecture's levels."""
    is_x86 = triple.startswith("x86_64")
    levels = levels or (_X86 if is_x86 else _ARM)
    cpus = {level: TARGETS[level]._replace(triple=triple) for level in levels}
    least = cpus["baseline" if is_x86 else levels[0]]
    return Platform(name, summary, tuple(cpus.values()), least, package)


PLATFORMS = {
    platform.name: platform
    for platform in (
        _hosted("x86_64-linux", "Linux on x86-64", "x86_64-unknown-linux-gnu", linux_files),
        _hosted("aarch64-linux", "Linux on 64-bit Arm", "aarch64-unknown-linux-gnu", linux_files),
        Platform(
            "riscv64-linux",
            "Linux on 64-bit RISC-V",
            (processors.RVV, processors.RV64),
            processors.RV64,
            linux_files,
        ),
        _hosted("x86_64-windows", "Windows 10 and later", coff.LIBRARY_TRIPLE, windows_files),
        _hosted(
            "aarch64-android",
            "Android 7 and later",
            "aarch64-unknown-linux-android24",
            android_files,
        ),
        _hosted(
            "x86_64-android",
            "Android's emulator, and Chromebooks",
            "x86_64-unknown-linux-android24",
            android_files,
            ("baseline", "avx2"),
        ),
        _hosted(
            "aarch64-macos",
            "macOS 11 and later on Apple silicon",
            "arm64-apple-macosx11.0.0",
            macos_files,
            _APPLE,
        ),
        _hosted(
            "x86_64-macos",
            "macOS 11 and later on Intel",
            "x86_64-apple-macosx11.0.0",
            macos_files,
            _X86[:2],
        ),
        _hosted("aarch64-ios", "iOS 15 and later", "arm64-apple-ios15.0.0", static_files),
        _hosted(
            "aarch64-ios-simulator",
            "The iOS simulator on Apple silicon",
            "arm64-apple-ios15.0.0-simulator",
            static_files,
            _APPLE,
        ),
        Platform(
            "wasm32",
            "Browsers and Node",
            (processors.WASM, processors.WASM_RELAXED),
            processors.WASM,
            web_files,
            1_000_000_000,
        ),
        *MICROCONTROLLERS,
    )
}


def choose(platform: str, cpu: str | None) -> tuple[Platform, Target]:
    if platform not in PLATFORMS:
        raise InputError(f"there is no target {platform!r}; there are {', '.join(PLATFORMS)}")
    cpus = {target.name: target for target in PLATFORMS[platform].cpus}
    if cpu is not None and cpu not in cpus:
        raise InputError(f"{platform} has no CPU level {cpu!r}; it has {', '.join(cpus)}")
    chosen, target = PLATFORMS[platform], cpus[cpu or next(iter(cpus))]
    # Firmware knows its processor, and all of it follows one calling convention.
    return chosen._replace(least=target) if target.bare_metal else chosen, target
