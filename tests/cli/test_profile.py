"""`profile`. Nothing here depends on how long a kernel takes."""

import json
import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rushlight
from rushlight.compiler.emit.probes import compile_probes
from rushlight.compiler.processors import TARGETS
from rushlight.runtime import peaks

MULTIPLY_ADDS = {"body.wide": 64 * 96, "body.narrow": 96 * 32, "head": 32 * 8}


@pytest.fixture(autouse=True)
def brief_probes(monkeypatch):
    monkeypatch.setattr(peaks, "_SECONDS", 0)


def save(name="model.pte", **options):
    body = OrderedDict(wide=nn.Linear(64, 96), relu=nn.ReLU(), narrow=nn.Linear(96, 32))
    module = nn.Sequential(OrderedDict(body=nn.Sequential(body), head=nn.Linear(32, 8))).eval()
    rows = ({0: torch.export.Dim("rows", min=2, max=40)},)
    rushlight.export(module, (torch.randn(9, 64),), dynamic_shapes=rows, **options).save(name)


def test_work_is_counted_by_module_and_the_trace_nests(shell):
    save()
    np.save("x.npy", np.ones((20, 64), np.float32))
    report = shell.json("profile", "model.pte", "x.npy", "--seconds", 0, "--trace", "trace.json")
    counted = {each["name"]: each["multiply_adds"] / 20 for each in report["modules"]}
    assert counted == MULTIPLY_ADDS | {"body": 64 * 96 + 96 * 32}
    whole = report["total"]
    assert sum(each["seconds"] for each in report["kernels"]) == pytest.approx(whole["seconds"])
    rate = report["limits"]["multiply_adds_per_second"]["float32"]
    launches = report["launches"]
    assert sum(x["compute_seconds"] for x in launches) == pytest.approx(
        whole["multiply_adds"] / rate
    )
    least = sum(max(x["compute_seconds"], x["bandwidth_seconds"]) for x in launches)
    assert whole["share_of_limit"] == pytest.approx(least / whole["seconds"])

    events, stack, around = json.loads(Path("trace.json").read_text())["traceEvents"], [], []
    for event in events:
        if event["ph"] == "E":
            assert stack.pop() == event["name"]
        else:
            around += [tuple(stack)] * (event["cat"] == "kernel")
            stack.append(event["name"])
    assert not stack and events[-1]["ts"] == pytest.approx(whole["seconds"] * 1e6)
    assert [event["name"] for event in events].count("body") == 2
    assert around == [
        ("forward", "body", "body.wide"),
        ("forward", "body", "body.narrow"),
        ("forward", "head"),
    ]
    printed = shell("profile", "model.pte", "--seconds", 0)
    assert printed.index("body ") < printed.index("body.wide") and "float32 limit" in printed


@pytest.mark.parametrize(("scheme", "kind"), [("int8-dynamic", "int8"), ("int4", "int4")])
def test_integer_kernels_are_held_to_their_own_limit(shell, scheme, kind):
    save(quantize=scheme)
    report = shell.json("profile", "model.pte", "--seconds", 0)
    wide = next(each for each in report["launches"] if each["multiply_adds"])
    rate = report["limits"]["multiply_adds_per_second"][kind]
    assert wide["compute_seconds"] == pytest.approx(40 * 64 * 96 / rate)


def test_every_turn_of_a_loop_is_counted(shell):
    class Repeated(nn.Module):
        def forward(self, rows, weight):
            return torch._higher_order_ops.map(lambda row, weight: row @ weight, rows, weight)

    rushlight.export(Repeated(), (torch.ones(50, 4, 16), torch.ones(16, 16))).save("model.pte")
    report = shell.json("profile", "model.pte", "--seconds", 0)
    assert report["total"]["multiply_adds"] == 50 * 4 * 16 * 16


def test_it_needs_no_torch_and_never_writes_over_a_model(shell):
    save()
    before = Path("model.pte").read_bytes()
    assert ".json" in shell.refusal("profile", "model.pte", "--trace", "model.pte")
    assert Path("model.pte").read_bytes() == before
    code = "import sys, rushlight.cli.profile; sys.exit('torch' in sys.modules)"
    subprocess.check_call([sys.executable, "-c", code])


@pytest.mark.parametrize("name", TARGETS)
def test_the_probes_compile_for_every_target(name):
    assert compile_probes(TARGETS[name])
