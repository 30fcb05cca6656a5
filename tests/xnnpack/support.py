"""Many cases in one module, and both runtimes as readers of its file."""

import torch
from exir.support import Stock
from oracle import assert_matches

import rushlight
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile
from rushlight.formats.xnnpack.payload import Payload


class Cases(torch.nn.Module):
    """Applies each case to the same inputs. A case is a function, or a module of the first."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases
        self.layers = torch.nn.ModuleList(
            case for case in cases.values() if isinstance(case, torch.nn.Module)
        )
        for layer in self.modules():
            if isinstance(layer, torch.nn.modules.batchnorm._BatchNorm):
                for tensor in (*layer.parameters(), layer.running_mean, layer.running_var):
                    tensor.data.uniform_(0.5, 1.5)
        self.eval()

    def forward(self, *inputs):
        layers = iter(self.layers)
        return [
            next(layers)(inputs[0]) if isinstance(case, torch.nn.Module) else case(*inputs)
            for case in self.cases.values()
        ]


def written_by_us(module, inputs, dynamic=None, backend="xnnpack"):
    return rushlight.export(module, inputs, None, dynamic and (dynamic,), backend=backend).buffer


def lowered_by_stock(module, inputs, dynamic=None, delegate=True):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(module, inputs, dynamic_shapes=dynamic and (dynamic,))
    partitioners = [XnnpackPartitioner()] if delegate else []
    return to_edge_transform_and_lower(program, partitioner=partitioners).to_executorch()


def assert_right(run, module, *calls, tolerance=None):
    """Names every case that differs from PyTorch."""
    wrong = {}
    for inputs in calls:
        with torch.no_grad():
            results = zip(module.cases, run(*inputs), module(*inputs), strict=True)
        for name, actual, expected in results:
            try:
                assert_matches(actual, expected, tolerance)
            except AssertionError as error:
                wrong[name] = " ".join(str(error).split())
    assert not wrong, "\n".join(f"{name}: {text}" for name, text in wrong.items())


def assert_right_on_both(program, module, *calls, tolerance=None):
    for run in (Stock(program), rushlight.load(program)):
        assert_right(run, module, *calls, tolerance=tolerance)


def calls_of(program):
    """Each instruction: a portable operator's name, or the list of a delegate's nodes."""
    file = ProgramFile(program, "test.pte")
    plan, calls = file.program.execution_plan[0], []
    for instruction in plan.chains[0].instructions:
        match instruction.instr_args:
            case schema.KernelCall(index, _):
                calls.append(plan.operators[index].name)
            case schema.DelegateCall(index, args):
                payload = Payload(file, file.delegate_span(plan.delegates[index]), len(args))
                calls.append([type(node.operation).__name__ for node in payload.graph.nodes])
    return calls


def payloads_of(program):
    file = ProgramFile(program, "test.pte")
    plan = file.program.execution_plan[0]
    calls = [each.instr_args for each in plan.chains[0].instructions]
    return [
        Payload(file, file.delegate_span(plan.delegates[call.delegate_index]), len(call.args))
        for call in calls
        if isinstance(call, schema.DelegateCall)
    ]


def portable_operators(program):
    names = {call for call in calls_of(program) if isinstance(call, str)}
    return {name for name in names if name.startswith("aten::") and "sym_" not in name}


def delegated_nodes(program):
    return [name for call in calls_of(program) if isinstance(call, list) for name in call]
