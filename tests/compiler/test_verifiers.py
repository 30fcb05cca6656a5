"""Each rule of the verifiers catches a pass that breaks it."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from oracle import exported
from torch import nn

from rushlight.compiler import pipeline
from rushlight.compiler.dtypes import FLOAT64
from rushlight.compiler.graph.contraction import Contraction
from rushlight.compiler.graph.expression import Load, as_expr
from rushlight.compiler.graph.index import Axis
from rushlight.compiler.graph.method import Jump, Label, buffer_of
from rushlight.compiler.graph.verify import VerificationError
from rushlight.compiler.processors import host_target
from rushlight.compiler.schedule.memory import weights_of
from rushlight.formats.pte import ProgramFile


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        first, second, third, last = self.layers
        x = first(x)
        return last(third(second(x))) + x


@cache
def program():
    return exported(Residual(), torch.randn(4, 16))


def layers(job):
    return [each for each in job.methods[0].tensors if isinstance(each.definition, Contraction)]


def redefine(job, **changes):
    tensor = layers(job)[0]
    node = tensor.definition
    tensor.definition = replace(node, **{name: f(node) for name, f in changes.items()})


def move(job, number, offset):
    buffer_of(layers(job)[number]).offset = offset(*map(buffer_of, layers(job)))


def misread(node):
    source = node.left.tensor
    return Load(source.dtype, source, 0) + node.body


def loop_over_a_dead_buffer(job):
    """The second layer's result is dead by the last, but a loop would read it again."""
    steps, again = job.plans[0].steps, Label()
    second, third = (buffer_of(each) for each in layers(job)[1:3])
    last = buffer_of(layers(job)[3])
    last.slot, last.offset, last.size = third.slot, second.offset, second.size
    steps.insert(2, again)
    steps.insert(5, Jump(as_expr(1) > 0, again))


def write_in_two_parts(job):
    """The second layer's result is begun before the first's, and written again once spoiled."""
    steps = job.plans[0].steps
    first = layers(job)[0]
    early = steps[0]._replace(source=replace(first, place=layers(job)[1].place))
    spoiler = replace(first, place=first.place._replace(buffer=replace(buffer_of(early.source))))
    steps[:0] = early, steps[0]._replace(source=spoiler)


GRAPH_FAULTS = {
    "comes after it": lambda job: job.methods[0].steps.reverse(),
    "lists a step twice": lambda job: job.methods[0].steps.append(layers(job)[0]),
    "goes to no label": lambda job: job.methods[0].steps.append(Jump(as_expr(1) > 0, Label())),
    "is not constant": lambda job: setattr(layers(job)[0], "constant", True),
    "is written with the wrong rank": lambda job: redefine(job, index=lambda node: (0,)),
    "is given float64": lambda job: redefine(job, body=lambda node: as_expr(node.body, FLOAT64)),
    "has no loop over": lambda job: redefine(job, body=lambda node: node.body + Axis("z", 3)),
    "reads with the wrong type or rank": lambda job: redefine(job, body=misread),
    "mixes types in add": lambda job: redefine(job, body=lambda node: node.body + as_expr(1)),
    "name each of its axes": lambda job: redefine(job, m=lambda node: ()),
    "varies along m": lambda job: redefine(job, m=lambda node: (node.n,), n=lambda node: node.m[0]),
}
PLAN_FAULTS = {
    "is misplaced": lambda job: move(job, 0, lambda *buffers: job.plans[0].arena.size),
    "spoils its own operand": lambda job: move(job, 2, lambda *buffers: buffers[1].offset),
    "reads a buffer that is overwritten": lambda job: move(
        job, 2, lambda *buffers: buffers[0].offset
    ),
    "is overwritten": loop_over_a_dead_buffer,
    "not yet written": lambda job: job.plans[0].steps.pop(0),
    "adds to a buffer": write_in_two_parts,
    "lies over other weights": lambda job: setattr(weights_of(job.methods[0])[1], "offset", 8),
    "has no algorithm, or no place": lambda job: setattr(layers(job)[0], "place", None),
}


@pytest.mark.parametrize("rule", GRAPH_FAULTS | PLAN_FAULTS)
def test_a_faulty_pass_is_named(rule):
    before = pipeline.GRAPH if rule in GRAPH_FAULTS else (*pipeline.GRAPH, *pipeline.SCHEDULE)
    faulty = pipeline.Pass("faulty", (GRAPH_FAULTS | PLAN_FAULTS)[rule])
    job = pipeline.Job(ProgramFile(program(), "program"), host_target())
    with pytest.raises(VerificationError, match=f"(?s){rule}.*after faulty"):
        pipeline.run(job, (*before, faulty))
