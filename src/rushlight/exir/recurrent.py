"""Recurrent layers as scans. PyTorch would unroll them, which fixes the length."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._higher_order_ops.scan import scan_op

aten = torch.ops.aten

# A step takes the state, one row of the projected input and the weights, and gives the new state.
Step = Callable[..., tuple[Tensor, ...]]


def _lstm(h: Tensor, c: Tensor, row: Tensor, weight: Tensor, *projection: Tensor) -> Any:
    admit, keep, candidate, emit = torch.addmm(row, h, weight).chunk(4, 1)
    c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
    h = emit.sigmoid() * c.tanh()
    return h @ projection[0] if projection else h, c


def _gru(h: Tensor, row: Tensor, weight: Tensor, *bias: Tensor) -> Any:
    given = row.chunk(3, 1)
    recalled = (torch.addmm(bias[0], h, weight) if bias else h @ weight).chunk(3, 1)
    reset, keep = (given[0] + recalled[0]).sigmoid(), (given[1] + recalled[1]).sigmoid()
    candidate = (given[2] + reset * recalled[2]).tanh()
    return (candidate + keep * (h - candidate),)


def _plain(activation: Callable[[Tensor], Tensor]) -> Step:
    return lambda h, row, weight: (activation(torch.addmm(row, h, weight)),)


def _sweep(
    step: Step, x: Tensor, state: list[Tensor], parameters: Sequence[Tensor], has_biases: bool
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction: its output at every step, and its last state."""
    input_weight, weight, *others = parameters
    biases, projection = (others[:2], others[2:]) if has_biases else ([], others)
    # Only the GRU gates its second bias, so any other layer adds both outside the loop.
    outer, inner = (biases[:1], biases[1:]) if step is _gru else (biases, [])
    rows = torch.nn.functional.linear(x, input_weight, sum(outer[1:], outer[0]) if outer else None)

    def body(*arguments: Tensor) -> list[Tensor]:
        new = step(*arguments)
        return [*new, new[0].clone()]  # A scan's results may not alias each other.

    weights = (weight.t(), *inner, *(each.t() for each in projection))
    *last, outputs = scan_op(body, [each.clone() for each in state], [rows], weights)
    return outputs, last


def _layers(
    step: Step,
    x: Tensor,
    initial: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    initial = [initial] if isinstance(initial, Tensor) else initial
    directions = 1 + bidirectional
    count = len(parameters) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    finals: list[list[Tensor]] = []
    for layer in range(layers):
        x = torch.dropout(x, dropout, True) if layer and train and dropout else x
        outputs = []
        for backwards in range(directions):
            n = len(finals)
            own, state = parameters[n * count : (n + 1) * count], [each[n] for each in initial]
            y, state = _sweep(step, x.flip(0) if backwards else x, state, own, has_biases)
            outputs.append(y.flip(0) if backwards else y)
            finals.append(state)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.lstm.input: partial(_layers, _lstm),
    aten.gru.input: partial(_layers, _gru),
    aten.rnn_tanh.input: partial(_layers, _plain(torch.tanh)),
    aten.rnn_relu.input: partial(_layers, _plain(torch.relu)),
}


@contextmanager
def traced_as_scans(but: Collection[Any] = ()) -> Iterator[None]:
    """Tracing runs an operator's Python kernels to learn its shapes, even if it stays whole."""
    keys = DispatchKey.CompositeImplicitAutograd, DispatchKey.Autograd
    with ExitStack() as stack, warnings.catch_warnings():
        # PyTorch warns about a list that its own recurrent modules keep.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
        for operator in DECOMPOSITIONS.keys() - set(but):
            kernels = dict.fromkeys(keys, torch.no_grad()(DECOMPOSITIONS[operator]))
            stack.enter_context(mock.patch.dict(operator.py_kernels, kernels))
            stack.enter_context(mock.patch.dict(operator._dispatch_cache, clear=True))
        yield
