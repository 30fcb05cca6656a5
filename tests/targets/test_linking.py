"""The runtime's own linker, and what it knows of the host without LLVM."""

import gc
import struct
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import pytest
import torch
from oracle import exported
from targets.harness import check_on
from targets.machines import Native, Qemu, tool
from torch import nn

import rushlight
from rushlight.compiler.emit.support import compile_support
from rushlight.compiler.host import host_features
from rushlight.compiler.processors import TARGETS, host_target
from rushlight.compiler.support import BRIDGE
from rushlight.errors import UnsupportedError
from rushlight.runtime.linker import link, macho

HOST = host_target()


class Prelinked(NamedTuple):
    """A machine that gets each object as our image, with only its imports left to fill in."""

    machine: object

    def run(self, folder, target):
        for path in sorted(folder.glob("*.o")):
            image = link(path.read_bytes())
            path.with_suffix(".image").write_bytes(image.code)
            lines, done = [".text", ".balign 4096", "start:"], 0
            for name, offset in [*image.imports.items(), (None, len(image.code))]:
                lines += [f'.incbin "{path.stem}.image", {done}, {offset - done}'] * (offset > done)
                lines += [f".quad {name}"] * bool(name)
                done = offset + 8
            lines += [f".globl {name}; {name} = start + {at}" for name, at in image.symbols.items()]
            path.with_suffix(".s").write_text("\n".join([*lines, ""]))
            tool(folder, f"{target.architecture}-linux-gnu-gcc", "-c", path.with_suffix(".s"))
        return self.machine.run(folder, target)


class Varied(nn.Module):
    """Tables, constants of several widths, calls between kernels, and calls to the C library."""

    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(3, 21, 3, padding=1), nn.Linear(17, 37)

    def forward(self, x):
        y = self.linear(self.convolution(x).relu()).softmax(-1)
        return y, x.double().tan().fmod(0.37), (x * 9).to(torch.int16) // 3, x.sort().values


X = torch.linspace(-1, 1, 3 * 19 * 17).reshape(1, 3, 19, 17)


@pytest.mark.parametrize("name", ["neon", "avx2"])
def test_images_run_on_both_architectures(name):
    target = TARGETS[name]
    machine = Native() if target.architecture == HOST.architecture else Qemu("max")
    artifact = check_on(Prelinked(machine), target, Varied().eval(), X, threads=2)
    assert "fmod" in link(artifact.objects[0]).imports


class FarApart(NamedTuple):
    """A machine that gets Mach-O objects whose sections are each 8 GB from the next."""

    machine: object

    def run(self, folder, target):
        for path in folder.glob("*.o"):
            data = bytearray(path.read_bytes())
            commands = dict(macho._commands(data))
            sections = struct.unpack_from("<64xI", data, commands[macho._SEGMENT])[0]
            addresses = {commands[macho._SEGMENT] + 104 + 80 * n: n + 1 for n in range(sections)}
            table, count = struct.unpack_from("<8xII", data, commands[macho._SYMBOL_TABLE])
            addresses |= {at + 8: data[at + 5] for at in range(table, table + 16 * count, 16)}
            for at, section in addresses.items():
                (address,) = struct.unpack_from("<Q", data, at)
                struct.pack_into("<Q", data, at, address + (section << 33))
            path.write_bytes(data)
        return self.machine.run(folder, target)


def test_an_object_for_apple_silicon_runs_with_its_sections_far_apart():
    target = TARGETS["neon-i8mm"]._replace(triple="arm64-apple-macosx11.0.0")
    artifact = check_on(FarApart(Prelinked(Qemu("max"))), target, Varied().eval(), X, threads=2)
    relocations = macho.read(artifact.objects[0]).relocations
    crossing = (each for each in relocations if not isinstance(each.target, str))
    assert any(each.target.section != each.place.section for each in crossing)
    support = link(compile_support(target))
    assert BRIDGE in support.symbols and "PyEval_SaveThread" in support.imports


@pytest.mark.parametrize("triple", ["arm64-apple-macosx11.0.0", "x86_64-unknown-linux-gnu"])
@pytest.mark.parametrize(
    "text", ["@written = global i64 1", "@x = external global i8 define ptr @f() { ret ptr @x }"]
)
def test_other_objects_are_refused(triple, text):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small")
    with pytest.raises(UnsupportedError, match="which the linker does not take"):
        link(machine.emit_object(llvm.parse_assembly(text)))


def test_code_is_not_writable_and_goes_with_its_model():
    def permissions():
        for line in Path("/proc/self/maps").read_text().splitlines():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            if start <= address < end:
                return line.split()[1]

    model = rushlight.load(exported(lambda x: x * 3, X))
    library = model.methods["forward"]._executable.library
    address = library.address("method_0")
    assert permissions() == "r-xp"
    del model, library
    gc.collect()
    assert permissions() != "r-xp"


def test_the_host_has_the_features_that_llvm_finds():
    ours, theirs = host_features(HOST.architecture), llvm.get_host_cpu_features()
    kin = [each for each in TARGETS.values() if each.architecture == HOST.architecture]
    needed = {feature for target in kin for feature in target.features}
    assert needed <= set(ours)
    assert all(ours[name] == theirs[name] for name in needed if name in theirs)
