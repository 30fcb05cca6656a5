"""Runs a program's graph in PyTorch."""

from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Interpreter, Node

from rushlight.exir import graphs
from rushlight.exir.examples import Example
from rushlight.exir.unchecked_kernels import CheckingBounds

aten = torch.ops.aten

_RANKINGS = aten.topk.default, aten.sort.default


class GraphRun(Interpreter):
    """Calls a program. Its state starts afresh and carries from call to call, in copies."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._specs = program.graph_signature.output_specs
        written = graphs.written_inputs(program.graph)
        self._stored = {
            name: tensor.detach().clone() if node in written else tensor
            for node, (name, tensor) in graphs.stored_tensors(program).items()
        }
        self._given = {node.name: n for n, node in enumerate(graphs.user_inputs(program))}

    def __call__(self, example: Example) -> list[Any]:
        """The results, flat, and then the inputs as the call leaves them."""
        inputs, results = example.copies(), []
        with torch.no_grad(), CheckingBounds():
            values = self.run(*self._stored.values(), *inputs, enable_io_processing=False)
        for spec, value in zip(self._specs, values, strict=True):
            if spec.kind in graphs.STATE_MUTATIONS:
                old = self._stored[str(spec.target)]
                self._stored[str(spec.target)] = torch.empty_like(old).copy_(value)
            elif spec.kind == OutputKind.USER_INPUT_MUTATION:
                inputs[self._given[str(spec.target)]] = value
            else:
                results.append(value.clone() if torch.is_tensor(value) else value)
        return [*results, *inputs]


def fails(program: ExportedProgram, calls: list[Example]) -> bool:
    """Whether PyTorch raises on one of the calls, made in turn from fresh state."""
    try:
        run = GraphRun(program)
        for example in calls:
            run(example)
    except Exception:
        return True
    return False


class NoisyRun(GraphRun):
    """Does to an edge program what another correct implementation might.

    Each float is off by up to `noise`, or by its type's rounding, and a negative `noise` makes the
    opposite errors. Ties are broken at random, and memory that nothing has written is random too.
    """

    def __init__(self, program: ExportedProgram, noise: float, seed: int) -> None:
        super().__init__(program)
        self._noise, self._generator = noise, torch.Generator().manual_seed(seed)

    def run_node(self, node: Node) -> Any:
        value = super().run_node(node)
        if node.target is aten.empty.memory_format:
            return (self._uniform(value) * 100).to(value.dtype)
        if not torch.is_tensor(value) or not (value.is_floating_point() or value.is_complex()):
            return value
        if _only_moves(node.target):
            return value
        size = max(abs(self._noise), torch.finfo(value.dtype).eps)
        errors = self._uniform(value) * (size if self._noise > 0 else -size)
        return (value * (1 + errors)).to(value.dtype)

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target not in _RANKINGS or not args[0].dim():
            return target(*args, **kwargs)
        x, *others = args
        nudged = x.double() + self._uniform(x) * 1e-9 * (x.double().abs().nan_to_num(0, 0) + 1e-30)
        _, order = target(nudged.nan_to_num(torch.nan), *others, **kwargs)
        position = 2 if target is aten.topk.default else 1
        dim = args[position] if len(args) > position else kwargs.get("dim", -1)
        return x.gather(dim, order), order

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        return torch.rand(like.shape, generator=self._generator) * 2 - 1


def _only_moves(target: Any) -> bool:
    return isinstance(target, OpOverload) and torch.Tag.view_copy in target.tags
