"""The fuzzer finds nothing, and would notice if there were something."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

FUZZER = Path(__file__).with_name("fuzz.py")


def fuzz(count, preparation=""):
    """In a process of its own, which has no threads when it forks."""
    code = f"import runpy\n{preparation}\nrunpy.run_path({str(FUZZER)!r}, run_name='__main__')"
    command = [sys.executable, "-c", code, "--count", str(count)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("count", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_no_mutant_does_harm(count):
    run = fuzz(count)
    assert run.returncode == 0, run.stdout + run.stderr
    refused, stopped, ran = map(int, re.findall(r"\d+", run.stdout)[:3])
    assert refused + stopped + ran == count
    assert stopped and ran > count // 10


def test_a_stray_access_is_noticed():
    shifted = (
        "from rushlight.compiler.schedule.nest import Lowering\n"
        "import os\n"
        "real = Lowering.addresses\n"
        "def shift(): Lowering.addresses = lambda s: [w + n % 2 for n, w in enumerate(real(s))]\n"
        "os.register_at_fork(after_in_child=shift)"
    )
    run = fuzz(30, shifted)
    assert run.returncode == 1
    assert "exit status -11" in run.stdout
