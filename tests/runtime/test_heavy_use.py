"""Threads, forks, Ctrl-C, files and caches that change, and months of running."""

import os
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from oracle import exported
from torch import nn

import rushlight


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def forward(self, step):
        return self.count.add_(step) + 0


class Slow(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("before", torch.zeros(1))
        self.register_buffer("after", torch.zeros(1))

    def forward(self, x):
        self.before.add_(1)
        product = x @ x @ x
        self.after.add_(product[0, 0] / len(x) ** 2)
        return product, torch.cat([self.before, self.after])


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for n in range(4):
        (folder / f"{n}.pte").write_bytes(exported(lambda x, n=n: x.tanh() + n, torch.ones(8)))
    (folder / "counter.pte").write_bytes(exported(Counter(), torch.ones(1, dtype=torch.int64)))
    (folder / "slow.pte").write_bytes(exported(Slow(), torch.ones(500, 500)))
    # Large enough to be mapped.
    table = nn.Embedding.from_pretrained(torch.arange(5000.0)[:, None].repeat(1, 256))
    program = rushlight.export(table, (torch.tensor([0, 1]),))
    program.save(folder / "table.pte")
    program.save(folder / "apart.pte", external_weights=True)
    return folder


@pytest.mark.parametrize(
    "scenario",
    [
        "many_models_load_and_run_at_once",
        "threads_take_turns_with_state",
        "fork_while_another_thread_compiles",
        "ctrl_c_during_compiles",
        "ctrl_c_during_calls",
        "a_file_changes_between_the_stages",
        "a_file_shrinks_during_loads",
        "a_file_shrinks_under_each_reader",
        "another_bus_error_still_ends_the_process",
        "the_cache_is_full",
        "the_cache_is_read_only",
        "processes_race_for_the_cache",
        "a_million_calls",
        "a_thousand_loads",
    ],
)
def test_the_process_survives(scenario, programs, tmp_path):
    shutil.copytree(programs, tmp_path, dirs_exist_ok=True)
    command = [sys.executable, Path(__file__).with_name("hard_use.py"), scenario]
    variables = os.environ | {"RUSHLIGHT_CACHE": str(tmp_path / "cache")}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()


def test_a_terminal_gets_a_clock_and_ctrl_c_ends_the_command(programs):
    screen, terminal = os.openpty()
    command = [sys.executable, "-m", "rushlight", "bench", "slow.pte", "--seconds", "100"]
    # A shell starts a background job with Ctrl-C ignored.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, cwd=programs, stderr=terminal, preexec_fn=heeding) as process:
        os.close(terminal)
        shown = b""
        while b"Timing: " not in shown:
            shown += os.read(screen, 100)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT
    os.close(screen)
