"""Processors with no operating system, and the boards that their examples are laid out for."""

from functools import partial
from typing import NamedTuple

from rushlight.compiler import processors
from rushlight.compiler.target import Target
from rushlight.standalone.library import Files, Library, Platform
from rushlight.standalone.native import render_c, static_files


class Board(NamedTuple):
    """One of QEMU's machines. Memories are an address and a size."""

    machine: str
    flash: tuple[int, int]
    ram: tuple[int, int]
    boot: int = 0
    """Where a Cortex-M finds its vectors."""


_MB = 1 << 20
BOARDS = {
    "cortex-m4": Board("mps2-an386", (0x400, 4 * _MB - 0x400), (0x2100_0000, 16 * _MB)),
    "cortex-m7": Board("mps2-an500", (0x400, 4 * _MB - 0x400), (0x6000_0000, 16 * _MB)),
    "cortex-m33": Board(
        "mps2-an505", (0x1000_0400, 4 * _MB - 0x400), (0x8000_0000, 16 * _MB), 0x1000_0000
    ),
    "cortex-m55": Board("mps3-an547", (0x6000_0000, 64 * _MB), (0x7000_0000, 16 * _MB)),
    "riscv32": Board("virt", (0x8000_0000, 64 * _MB), (0x8400_0000, 16 * _MB)),
}


def link_command(platform: str, target: Target, name: str) -> list[str]:
    """GCC and its options, to link a program for the board. Sources and libraries follow."""
    if target.is_cortex_m:
        compiler = ["arm-none-eabi-gcc", f"-mcpu={platform}", f"-mfloat-abi={target.name}"]
        library = ["--specs=rdimon.specs"]
    else:
        compiler = ["riscv64-unknown-elf-gcc", f"-march=rv32{target.name}", f"-mabi={target.abi}"]
        library = [
            "--specs=picolibc.specs",
            "--oslib=semihost",
            "--crt0=semihost",
            "-Wl,--wrap=main",
        ]
    return [*compiler, *library, f"-T{name}_board.ld", "-Wl,--gc-sections", f"{name}_startup.c"]


def emulator_command(platform: str) -> list[str]:
    """QEMU and its options. The program's file follows."""
    system = (
        ["qemu-system-riscv32", "-bios", "none"] if platform == "riscv32" else ["qemu-system-arm"]
    )
    return [*system, "-M", BOARDS[platform].machine, "-nographic", "-semihosting", "-kernel"]


def _files(library: Library) -> Files:
    name, platform = library.name, library.platform.name
    link = link_command(platform, library.target, name)
    commands = [
        " ".join([*link, f"{name}_example.c", f"lib{name}.a", "-lm", "-o", "example.elf"]),
        " ".join([*emulator_command(platform), "example.elf"]),
    ]
    render = partial(render_c, library=library, board=BOARDS[platform], commands=commands)
    family = "arm" if library.target.is_cortex_m else "riscv"
    return static_files(library) | {
        f"{name}_example.c": render("example.c"),
        f"{name}_startup.c": render(f"{family}.c"),
        f"{name}_board.ld": render(f"{family}.ld"),
    }


def _platform(name: str, summary: str, *cpus: Target) -> Platform:
    return Platform(name, summary, cpus, cpus[0], _files)


def _arm(target: Target, summary: str) -> Platform:
    """The levels are named as GCC's `-mfloat-abi` names them."""
    softfp = target._replace(name="softfp", triple=target.triple.removesuffix("hf"))
    return _platform(target.cpu, summary, target, softfp)


MICROCONTROLLERS = (
    _arm(processors.CORTEX_M4, "Cortex-M4 with an FPU"),
    _arm(processors.CORTEX_M7, "Cortex-M7"),
    _arm(processors.CORTEX_M33, "Cortex-M33 with DSP and an FPU"),
    _arm(processors.CORTEX_M55, "Cortex-M55, with Helium"),
    _platform(
        "riscv32", "32-bit RISC-V with no operating system", processors.RV32, processors.RV32_FLOAT
    ),
)
