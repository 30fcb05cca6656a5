"""Libraries for Windows, linked by MinGW and in Microsoft's manner, and run under Wine."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle import exported
from standalone.programs import saved
from standalone.running import STRICT, results
from targets.machines import tool
from wine import windows_folder, wine

from rushlight.compiler.dtypes import INT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import stack_array
from rushlight.compiler.emit.objects import new_module, object_code
from rushlight.compiler.processors import host_targets
from rushlight.errors import FileError
from rushlight.standalone import PLATFORMS, build
from rushlight.standalone.windows import IMPORTS

WINDOWS, GCC = "x86_64-windows", "x86_64-w64-mingw32-gcc"
HERE = Path(__file__).parent


def link(folder, *files):
    tool(folder, GCC, *STRICT, "-std=c99", "-I.", "-Wl,--fatal-warnings", "-oprogram.exe", *files)


def run(folder, *command):
    done = wine(command, folder)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the two models of contract.c."""
    folder = tmp_path_factory.mktemp("windows")
    for name in ("ledger", "int4"):
        build(saved(name, folder)[0], WINDOWS, folder)
    return folder


@pytest.mark.parametrize("suffix", [".lib", "-static.lib"])
def test_the_interface_keeps_its_contract(built, suffix):
    link(built, HERE / "contract.c", f"ledger{suffix}", f"int4{suffix}")
    run(built, "program.exe")


@pytest.mark.parametrize("suffix", [".lib", "-static.lib"])
def test_microsofts_dialect_and_linker_need_nothing_of_mingw(built, suffix):
    """Clang and lld-link imitate MSVC, without its headers or start-up code."""
    (built / "bare.c").write_text("""
        #include "int4.h"
        #include "ledger.h"
        static ledger_instance model;
        static char memory[LEDGER_THREAD_BYTES(2)];
        static const float one[2] = {1, 1};
        static union { float values[2]; uint32_t bits[2]; } sum;
        void ExitProcess(unsigned code);
        void start(void) {
            ExitProcess(ledger_init(&model, sizeof model)
                || ledger_start_threads(&model, 2, memory, sizeof memory)
                || ledger_add(&model, one, sizeof one, sum.values, sizeof sum)
                || ledger_stop_threads(&model)
                || int4_reset(NULL) != INT4_NULL_POINTER
                || sum.bits[0] != 0x40C00000 /* 6 */);
        }
    """)
    zig = [sys.executable, "-m", "ziglang"]
    options = ["-target", "x86_64-windows-msvc", "-ffreestanding", "-Os", *STRICT]
    tool(built, *zig, "cc", *options, "-c", "bare.c", "-o", "bare.obj")
    # These two hold only the names of what Windows exports.
    system = [tool(built, GCC, f"-print-file-name=lib{x}.a").decode().strip() for x in IMPORTS]
    options = ["/WX", "/nodefaultlib", "/entry:start", "/subsystem:console", "/out:bare.exe"]
    tool(built, *zig, "lld-link", *options, "bare.obj", f"ledger{suffix}", f"int4{suffix}", *system)
    run(built, "bare.exe")


def test_cmake_finds_both_libraries(tmp_path):
    """The model is large enough for the example's second thread to take a share."""
    model, x = torch.nn.Linear(256, 256).requires_grad_(False), torch.randn(64, 256)
    (path := tmp_path / "net.pte").write_bytes(exported(model, x))
    build(path, WINDOWS, tmp_path / "built here")
    (tmp_path / "CMakeLists.txt").write_text("""
        cmake_minimum_required(VERSION 3.21)
        project(app C)
        find_package(net REQUIRED PATHS "built here")
        foreach(kind static shared)
          add_executable(${kind} "built here/net_example.c")
          target_link_libraries(${kind} PRIVATE net::${kind})
        endforeach()
        add_custom_command(TARGET shared POST_BUILD
          COMMAND ${CMAKE_COMMAND} -E copy $<TARGET_RUNTIME_DLLS:shared> $<TARGET_FILE_DIR:shared>)
    """)
    windows_folder()
    tool(tmp_path, GCC, "--version")
    tool(tmp_path, "cmake", "-B", "out", "-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={GCC}")
    tool(tmp_path, "cmake", "--build", "out")
    for kind in ("static", "shared"):
        command = [tmp_path / f"out/{kind}.exe"]
        [(found, wanted)] = results(tmp_path, command, [x.numpy()], [model(x).numpy()], run)
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def maths(x, z):
    """Functions whose names, calling convention or results are peculiar on Windows."""
    special, wide = torch.special, x.double()
    singles = [x.round(), x.floor(), x.hypot(x + 1), x.lgamma(), x.fmod(0.3), x.abs().pow(x)]
    singles += [special.bessel_j0(x), special.bessel_y1(x.abs()), x.frexp().mantissa]
    doubles = [wide.round(), wide.hypot(wide + 1), wide.erf(), (wide * 1e15).long() // 1_000_003]
    pairs = [z.sqrt(), z.log(), z.asin(), z.asinh(), z**z]
    return *map(torch.stack, (singles, doubles, pairs)), x.half()


def test_imported_maths_gives_pytorchs_answers(tmp_path):
    """The baseline level calls the C library even to round."""
    x = torch.tensor([0.5, 1.5, -2.5, 0.7])
    z = torch.tensor([2.5, -2.5, 2.5j, 0.3 - 0.4j], dtype=torch.complex128)
    (tmp_path / "net.pte").write_bytes(exported(maths, x, z))
    build(tmp_path / "net.pte", WINDOWS, tmp_path, cpu="baseline")
    inputs, expected = [x.numpy(), z.numpy()], [each.numpy() for each in maths(x, z)]
    for library in ("net.lib", "net-static.lib"):  # the second calls MinGW's maths
        link(tmp_path, "net_example.c", library)
        for found, wanted in results(tmp_path, ["program.exe"], inputs, expected, run):
            np.testing.assert_allclose(found, wanted, rtol=1e-5 if wanted.itemsize < 8 else 1e-12)


def test_microsofts_c_library_has_all_that_may_be_imported():
    listing = tool(windows_folder(), "llvm-readobj", "--coff-exports", "ucrtbase.dll").decode()
    assert set(IMPORTS["ucrtbase"]) <= set(re.findall(r"Name: (\w+)", listing))


def test_a_lesser_processor_gets_a_status(tmp_path):
    lacking = {cpu.name for cpu in PLATFORMS[WINDOWS].cpus} - {cpu.name for cpu in host_targets()}
    if not lacking:
        pytest.skip("this processor has every level")
    build(saved("int4", tmp_path)[0], WINDOWS, tmp_path, cpu=max(lacking))
    link(tmp_path, "int4_example.c", "int4.lib")
    assert b"lacks instructions" in wine(["program.exe"], tmp_path).stderr


def test_a_large_frame_is_probed_and_unwound(tmp_path):
    target = PLATFORMS[WINDOWS].least
    function = Function(new_module(target), target, "large", 1, public=True)
    frame = stack_array(function, INT64, 20_000)
    frame[0] = function.parameters[0]
    function.finish(function.call("depth", frame, returns=INT64))
    (tmp_path / "large.o").write_bytes(object_code(function.module, target))
    assert b"__chkstk>" in tool(tmp_path, "llvm-objdump", "--disassemble-symbols=large", "large.o")
    (tmp_path / "main.c").write_text("""
        long long large(long long);
        unsigned short RtlCaptureStackBackTrace(unsigned long, unsigned long, void **, void *);
        long long depth(long long *more) {
            void *frames[32];
            return RtlCaptureStackBackTrace(0, 32, frames, 0) + *more;
        }
        int main(void) {
            long long none = 0;
            return large(100) != depth(&none) + 101;
        }
    """)
    link(tmp_path, "main.c", "large.o")
    run(tmp_path, "program.exe")


def test_the_dll_is_reproducible_and_has_only_the_interface(built, tmp_path):
    report = build(built / "int4.pte", WINDOWS, tmp_path)
    assert all(path.read_bytes() == (built / path.name).read_bytes() for path in report.files)

    def names(option):
        listing = tool(tmp_path, "llvm-readobj", option, "int4.dll").decode()
        return set(re.findall(r"Name: (\S+)", listing))

    declared = re.findall(r"(int4_\w+)\(", (tmp_path / "int4.h").read_text())
    assert names("--coff-exports") == set(declared)
    assert names("--coff-imports") == {"kernel32.dll", "ucrtbase.dll"}
    assert b"IMAGE_SCN_MEM_WRITE" not in tool(tmp_path, "llvm-readobj", "--sections", "int4.dll")
    totals = tool(tmp_path, "llvm-size", "--totals", "int4-static.lib").splitlines()[-1]
    assert report.code_bytes + report.weight_bytes == pytest.approx(int(totals.split()[3]), abs=200)


def test_a_dll_in_use_stops_a_rebuild_before_anything_changes(built, tmp_path, monkeypatch):
    def replace_all_but_dlls(draft, target, replace=os.replace):
        if target.endswith(".dll"):
            raise PermissionError("Access is denied")
        replace(draft, target)

    files = build(built / "int4.pte", WINDOWS, tmp_path).files
    before = [path.read_bytes() for path in files]
    monkeypatch.setattr(os, "replace", replace_all_but_dlls)
    with pytest.raises(FileError, match=r"int4\.dll: Access is denied"):
        build(built / "int4.pte", WINDOWS, tmp_path, cpu="baseline")
    assert [path.read_bytes() for path in files] == before
