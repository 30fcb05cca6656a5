"""Small modules, and stock ExecuTorch as the reader of our files."""

import copy

import torch
from executorch.runtime import Runtime
from torch.utils import _pytree as pytree

import rushlight
from rushlight.exir import to_edge
from rushlight.formats.pte import ProgramFile


class Lambda(torch.nn.Module):
    """A module whose forward is `function`. With members, the function gets the module first."""

    def __init__(self, function, **members):
        super().__init__()
        self.function, self.has_members = function, bool(members)
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *args):
        return self.function(self, *args) if self.has_members else self.function(*args)


def exported(function, *inputs, dynamic=None, **members):
    shapes = dynamic and (dynamic,)
    return torch.export.export(Lambda(function, **members), inputs, dynamic_shapes=shapes)


class Stock:
    """A program in stock ExecuTorch, with all of its methods loaded before any runs."""

    def __init__(self, source, data=None):
        self.source = getattr(source, "buffer", source)
        self.program = Runtime.get().load_program(self.source, data_path=data)
        self.methods = {name: self.program.load_method(name) for name in self.program.method_names}

    def __call__(self, *inputs, method="forward"):
        dense = pytree.tree_map_only(torch.Tensor, _row_major, inputs)
        return list(self.methods[method].execute(pytree.tree_leaves(dense)))


def _row_major(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())


def assert_same(actual, expected, **tolerances):
    actual, expected = pytree.tree_leaves(actual), pytree.tree_leaves(expected)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_runs_on_stock(module, *calls, dynamic_shapes=None, **tolerances):
    """Export with the first call's inputs, and compare every call with PyTorch."""
    traced = torch.export.export(module, calls[0], dynamic_shapes=dynamic_shapes)
    program = to_edge(traced).to_executorch()
    _compare(Stock(program), module, calls, tolerances)
    return program


def assert_runs(module, *calls, dynamic_shapes=None, **tolerances):
    """The same through the short interface, on both stock's runtime and ours."""
    program = rushlight.export(module, calls[0], dynamic_shapes=dynamic_shapes)
    for run in (Stock(program), rushlight.load(program.buffer)):
        _compare(run, module, calls, tolerances)
    return program


def _compare(run, module, calls, tolerances):
    reference = copy.deepcopy(module)
    for inputs in calls:
        assert_same(run(*inputs), reference(*inputs), **tolerances)


def read(program):
    file = ProgramFile(program.buffer, "test.pte")
    file.verify()
    return file


def plan_of(program, name="forward"):
    return next(p for p in program._emitter_output.program.execution_plan if p.name == name)


def values_of(program, kind, name="forward"):
    return [value.val for value in plan_of(program, name).values if isinstance(value.val, kind)]


def operators_of(program, name="forward"):
    return [f"{op.name}.{op.overload}" for op in plan_of(program, name).operators]


def targets_of(program):
    return [node.target for node in program.graph.nodes if node.op == "call_function"]
