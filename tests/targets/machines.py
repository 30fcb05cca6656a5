"""Places to run generated code. Each builds the driver in a folder, and returns what it sends."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from rushlight.compiler.processors import TARGETS, host_targets

HERE = Path(__file__).parent
_SECTOR, _CYLINDER = 512, 16 * 63 * 512
_LOAD_ADDRESS = 0x40_0000


def tool(folder, name, *arguments, check=True):
    """Run a program from Debian's packages, which .ci/run lists."""
    if not shutil.which(name):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{name} is not installed")
    done = subprocess.run(
        [name, *arguments],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env=os.environ | {"TERM": "vt100"},
        timeout=300,
    )
    if check and done.returncode:
        pytest.fail(f"{name} gave {done.returncode}: {done.stderr.decode(errors='replace')}")
    return done.stdout if check else done.stdout + done.stderr


def _link(folder, target, *options):
    sources = HERE / "driver.c", *sorted(folder.glob("*.o"))
    flags = "-O1", "-static", "-pthread", "-I.", "-Wl,-z,noexecstack", "-o", "driver"
    tool(folder, f"{target.architecture}-linux-gnu-gcc", *sources, "-lm", *flags, *options)
    return folder / "driver"


class Native:
    """This processor."""

    def run(self, folder, target):
        return tool(folder, _link(folder, target))


class Qemu(NamedTuple):
    """An emulated Linux process. Instructions that `cpu` lacks are illegal."""

    cpu: str

    def run(self, folder, target):
        return tool(folder, f"qemu-{target.architecture}", "-cpu", self.cpu, _link(folder, target))


class Bochs(NamedTuple):
    """An emulated PC with one core and no system. Unlike QEMU, it has AVX-512 and VNNI."""

    cpu: str

    def run(self, folder, target):
        options = "-DBARE_METAL", "-fno-stack-protector", "-Wl,-e,main"
        entry, image = _loaded(_link(folder, target, *options).read_bytes())
        facts = {"ADDRESS": _LOAD_ADDRESS, "ENTRY": entry, "SECTORS": -(-len(image) // _SECTOR)}
        tool(
            folder,
            "x86_64-linux-gnu-gcc",
            *(HERE / "boot.S", "-nostdlib", "-static", "-o", "boot"),
            "-Wl,-Ttext=0x7C00,--oformat=binary,--build-id=none",
            *(f"-D{name}={value}" for name, value in facts.items()),
        )
        disk = (folder / "boot").read_bytes()[:_SECTOR] + image
        (folder / "disk").write_bytes(disk + bytes(-len(disk) % _CYLINDER))
        (folder / "commands").write_text("c\nq\n")
        (folder / "bochsrc").write_text(
            f"cpu: model={self.cpu}, reset_on_triple_fault=0\n"
            "megs: 256\n"
            "ata0-master: type=disk, path=disk, mode=flat\n"
            "boot: disk\n"
            "display_library: term\n"
            "speaker: enabled=0\n"
            "sound: driver=dummy\n"
            "port_e9_hack: enabled=1\n"
            "panic: action=fatal\n"
        )
        # Bochs reports even a requested shutdown as a failure.
        printed = tool(folder, "bochs", "-q", "-f", "bochsrc", "-rc", "commands", check=False)
        results = re.search(rb"<results>([0-9a-f]*)</results>", printed)
        if results is None:
            pytest.fail(f"the machine stopped early: {printed[-4000:].decode(errors='replace')}")
        return bytes.fromhex(results[1].decode())


_EMULATED = {
    "avx512-vnni": Bochs("tigerlake"),
    "avx512": Bochs("tigerlake"),
    "avx2": Bochs("tigerlake"),
    "neon-i8mm": Qemu("max"),
    "neon-dot": Qemu("cortex-a76"),
    "neon": Qemu("cortex-a53"),
}
MACHINES = _EMULATED | {target.name: Native() for target in host_targets()}
"""Where each target runs: on this processor if it can."""
RECORDS = dict(TARGETS)
if "avx2-vnni" not in MACHINES:  # no emulator has it, but AVX-512 encodes the same instruction
    MACHINES["avx2-vnni"], _wide = _EMULATED["avx512-vnni"], TARGETS["avx512-vnni"]
    RECORDS["avx2-vnni"] = TARGETS["avx2-vnni"]._replace(cpu=_wide.cpu, features=_wide.features)


def _loaded(elf):
    """An executable's entry point, and its memory from `_LOAD_ADDRESS` on."""
    entry, table, size, count = struct.unpack_from("<24xQQ14xHH", elf)
    image = bytearray()
    for header in range(table, table + size * count, size):
        kind, offset, address, stored, whole = struct.unpack_from("<I4xQQ8xQQ", elf, header)
        if kind == 1:
            image += bytes(address - _LOAD_ADDRESS - len(image))
            image += elf[offset : offset + stored].ljust(whole, b"\0")
    return entry, bytes(image)
