"""The stages: what they print, what can be left out, and what a new record or algorithm changes."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from compiler.guarded import Guarded
from oracle import assert_matches, exported
from torch import nn

import rushlight
from rushlight.compiler import pipeline
from rushlight.compiler.algorithms import CPU
from rushlight.compiler.emit.kernels.kernel import ContractionKernel
from rushlight.compiler.graph.term import substitute
from rushlight.compiler.machine import Machine
from rushlight.compiler.processors import TARGETS, host_target
from rushlight.compiler.schedule.algorithm import Algorithm, Candidate, Tiling, tiled
from rushlight.errors import InputError
from rushlight.formats.pte import ProgramFile

ARCHITECTURE = (Path(__file__).parents[2] / "docs/architecture.md").read_text("utf-8")
NOT_IN_FLOAT_NETWORKS = (
    *("keep_integers", "multiply_integers", "simplify_requantization", "share_operands"),
    *("share_tables", "update_in_place", "fuse_rotations"),
)


@cache
def small_model():
    """The one that the manual follows."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    x = torch.randn(1, 3, 8, 8)
    return model, x, exported(model, x)


def scheduled(program, target, **options):
    job = pipeline.Job(ProgramFile(program, "program"), target, **options)
    return pipeline.run(job, (*pipeline.GRAPH, *pipeline.SCHEDULE))


PRINTING = """
import json, sys
from rushlight.compiler import pipeline, processors
from rushlight.formats.pte import ProgramFile
printed, file = {}, ProgramFile(sys.stdin.buffer.read(), "program")
target = processors.TARGETS["avx2"]._replace(triple="x86_64-unknown-linux-gnu")
pipeline.compile_program(file, target, shown=["all"], show=printed.__setitem__)
json.dump(printed, sys.stdout)
"""


def test_the_manual_shows_what_each_stage_prints():
    # In a new process, since the order of a sum's terms depends on which of them were made first.
    printed = subprocess.check_output([sys.executable, "-c", PRINTING], input=small_model()[2])
    printed = json.loads(printed)
    excerpts = re.findall(r"```\n--- after (\w+)\n(.*?)```", ARCHITECTURE, re.DOTALL)
    assert {"lift", "choose_algorithms", "plan", "emit", "assemble"} <= dict(excerpts).keys()
    for name, excerpt in excerpts:
        pieces = (each.strip() for line in excerpt.splitlines() for each in line.split("..."))
        assert [each for each in pieces if each not in printed[name].expandtabs()] == []


def test_the_manual_lists_the_whole_pipeline():
    tables = ARCHITECTURE.partition("### Passes")[2]
    rows = re.findall(r"^\| `(\w+)` \|.*\| (yes|no) \|$", tables, re.MULTILINE)
    steps = (*pipeline.PASSES, *CPU.algorithms)
    assert rows == [(each.name, "yes" if each.optional else "no") for each in steps]


def test_a_fusion_groups_tensors_have_names_of_their_own(monkeypatch, capsys):
    layers = nn.LayerNorm(64), nn.Softmax(-1), nn.Linear(64, 64), nn.LayerNorm(64)
    program = exported(nn.Sequential(*layers), torch.randn(32, 64))
    monkeypatch.setenv("RUSHLIGHT_SHOW", "all")
    rushlight.load(program)
    assert re.search(r"t\d+ \S+ = matmul_\w+\(t\d+_1 ", capsys.readouterr().err)


def test_the_environment_names_what_to_show(monkeypatch, capsys):
    monkeypatch.setenv("RUSHLIGHT_SHOW", "tile_products, plan")
    rushlight.load(small_model()[2])
    headings = re.findall("--- after (.*)", capsys.readouterr().err)
    assert headings == ["choose_algorithms", "plan"]


@pytest.mark.parametrize(("variable", "name"), [("SHOW", "plans"), ("SKIP", "lay_out")])
def test_a_name_that_is_not_allowed_is_refused(monkeypatch, variable, name):
    monkeypatch.setenv(f"RUSHLIGHT_{variable}", name)
    with pytest.raises(InputError, match=f"only .*fuse_rows.*, not {name}$"):
        rushlight.load(small_model()[2])


class Decoder(nn.Module):
    """Has work for the passes that float networks do not reach. Its numbers are exact in int8."""

    def __init__(self):
        super().__init__()
        self.register_buffer("cache", torch.zeros(8, 32))
        self.register_buffer("table", torch.randint(-9, 9, (40, 32), dtype=torch.int8))
        self.register_buffer("other", torch.randint(-9, 9, (24, 32), dtype=torch.int8))

    def forward(self, tokens, places):
        ops, limits = torch.ops.quantized_decomposed, (-128, 127, torch.int8)

        def real(stored, scale):
            return ops.dequantize_per_tensor(stored, scale, 0, *limits)

        def rounded(x, scale):
            return real(ops.quantize_per_tensor(x, scale, 0, *limits), scale)

        x = real(self.table[tokens], 0.5)
        self.cache[places] = x
        turned = rounded(x.roll(1, 1).relu(), 0.5)
        scores = [turned @ real(each, 0.5).T for each in (self.table, self.other)]
        weights = [turned @ self.cache.T, turned.flip(0) @ self.cache.T]
        padded = nn.functional.pad(turned, (1, 2))
        rotated = torch.cat([-scores[1][:, 12:], scores[1][:, :12]], 1) * 2
        return rounded(scores[0] + 1, 0.25), rotated, weights, padded.sum(1)


@cache
def decoder():
    from torch.ao.quantization.fx import _decomposed  # noqa: F401  (defines the operators)

    torch.manual_seed(0)
    model, inputs = Decoder(), (torch.tensor([3, 39, 0]), torch.tensor([5, 0, 2]))
    return exported(model, *inputs), inputs, model(*inputs)


@pytest.mark.parametrize("name", NOT_IN_FLOAT_NETWORKS)
def test_a_quantized_model_with_state_is_right_with_a_pass_skipped(monkeypatch, name):
    program, inputs, expected = decoder()
    graphs = [str(scheduled(program, host_target(), skip=s).methods[0]) for s in ([], [name])]
    assert graphs[0] != graphs[1]
    monkeypatch.setenv("RUSHLIGHT_SKIP", name)
    assert_matches(rushlight.load(program)(*inputs), expected)


@cache
def convolutions():
    """With the same weights, the first has far more positions to save work on."""
    first, second = (nn.Conv2d(32, 32, 3, padding=1) for _ in range(2))
    model = nn.Sequential(first, nn.AvgPool2d(2), second)
    return exported(model, torch.randn(1, 32, 48, 48))


def plan_on(program, **numbers):
    return scheduled(program, TARGETS["avx2"]._replace(machine=Machine(**numbers))).plans[0]


def test_a_budget_for_weights_goes_where_it_saves_most():
    least = plan_on(convolutions(), weight_growth=1).weight_bytes
    uses = []
    for growth in (1, 2, 3.1, 9):
        plan = plan_on(convolutions(), weight_growth=growth)
        assert plan.weight_bytes <= 1.02 * growth * least
        uses.append(
            [each.name.startswith("winograd") for each in plan.kernels if each.multiply_adds]
        )
    assert uses[0] == [False, False] and uses[1] == [True, False] and uses[-1] == [True, True]


def test_a_machines_numbers_decide_the_plan():
    def kernels(**numbers):
        return [each.name for each in plan_on(convolutions(), **numbers).kernels]

    assert "winograd_4x4" in kernels()
    assert "matmul_6x16" in kernels(transform_cycles=1000)
    assert "matmul_2x32" in kernels(transform_cycles=1000, row_pointers=2)


class ByElement(ContractionKernel):
    def __init__(self, nest, target):
        super().__init__(nest, target)
        self.name, self.tasks = "by_element", [axis.extent for axis in nest.axes]

    def emit(self, code, task, scratch):
        point = dict(zip(self._node.axes, task, strict=True))
        self._store(code, point, code.value(substitute(self._node.reduction, point)))


@dataclass(frozen=True)
class OneElement(Tiling):
    def kernels(self, nest, target):
        return [ByElement(nest, target)]


def test_a_new_algorithm_needs_only_its_line_in_the_list(monkeypatch):
    def candidates(tensor, node, target):
        if node.m:
            yield Candidate(0, 0, lambda: tiled(node, node.reduction, OneElement(1, 1)))

    algorithms = (*CPU.algorithms, Algorithm("by_element", candidates))
    monkeypatch.setattr(pipeline, "CPU", CPU._replace(algorithms=algorithms))
    model, x, program = small_model()
    run = Guarded(program, host_target(), at_end=True)
    assert [name.partition("_")[0] for name in run.kernels] == ["by", "matmul"]
    assert_matches(run([np.asarray(x)], [(1, 10)]), model(x))
