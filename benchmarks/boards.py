"""Builds a program for a microcontroller, and measures one call on an emulated board."""

import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rushlight import standalone
from rushlight.standalone.microcontrollers import emulator_command, link_command
from rushlight.standalone.platforms import choose

_DRIVER = Path(__file__).with_suffix(".c")


class Run(NamedTuple):
    report: standalone.Report
    result: np.ndarray
    instructions: int
    stack_bytes: int
    """What the call really wrote to."""


def run_on_board(
    folder: Path, report: standalone.Report, sources: list[str], *arguments: str
) -> str:
    """Link the library in the folder with GCC, run it under QEMU, and return what it printed."""
    _, target = choose(report.target, report.cpu)
    link = [*link_command(report.target, target, report.name), "-O2", "-I.", "-Wall", "-Werror"]
    _execute(folder, *link, *sources, f"lib{report.name}.a", "-lm", "-o", "program.elf")
    options = ["program.elf", "-icount", "shift=0", "-append", " ".join(arguments)]
    return _execute(folder, *emulator_command(report.target), *options)


def measure(
    program: Path, platform: str, folder: Path, given: np.ndarray, like: np.ndarray, **options: Any
) -> Run:
    """The program takes one tensor, and returns one of the shape and type of `like`."""
    report = standalone.build(program, platform, folder, name="model", **options)
    given.tofile(folder / "input")
    sources = [f"-DINPUT_BYTES={given.nbytes}", f"-DRESULT_BYTES={like.nbytes}", str(_DRIVER)]
    instructions, stack = run_on_board(folder, report, sources, "input", "result").split()
    result = np.fromfile(folder / "result", like.dtype).reshape(like.shape)
    return Run(report, result, int(instructions), int(stack))


def _execute(folder: Path, *command: str) -> str:
    done = subprocess.run(
        command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    if done.returncode:
        raise RuntimeError(f"{command[0]} gave {done.returncode}: {done.stdout}{done.stderr}")
    return done.stdout + done.stderr
