"""Recurrent layers as scans. PyTorch would unroll them, which fixes the length."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op

from rushlight.exir.patches.packing import Layout
from rushlight.exir.patches.redirection import traced_as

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
    step: Step,
    sequences: list[Tensor],
    state: list[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
) -> tuple[Tensor, list[Tensor]]:
    """One layer in one direction: its output at every step, and its last state.

    The input may be followed by a mask. Where that is false, the state stays as it is.
    """
    x, *masks = sequences
    input_weight, weight, *others = parameters
    biases, projection = (others[:2], others[2:]) if has_biases else ([], others)
    # Only the GRU gates its second bias, so any other layer adds both outside the loop.
    outer, inner = (biases[:1], biases[1:]) if step is _gru else (biases, [])
    rows = torch.nn.functional.linear(x, input_weight, sum(outer[1:], outer[0]) if outer else None)

    def body(*arguments: Tensor) -> list[Tensor]:
        old, (row, *others) = arguments[: len(state)], arguments[len(state) :]
        new = step(*old, row, *others[len(masks) :])
        if masks:
            new = tuple(torch.where(others[0], *pair) for pair in zip(new, old, strict=True))
        return [*new, new[0].clone()]  # A scan's results may not alias each other.

    weights = (weight.t(), *inner, *(each.t() for each in projection))
    *last, outputs = scan_op(body, [each.clone() for each in state], [rows, *masks], weights)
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
    masks: Sequence[Tensor] = (),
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
            sequences = [each.flip(0) if backwards else each for each in (x, *masks)]
            y, state = _sweep(step, sequences, state, own, has_biases)
            outputs.append(y.flip(0) if backwards else y)
            finals.append(state)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _packed_layers(
    step: Step, data: Tensor, batch_sizes: Tensor, initial: Tensor | Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    batch = (initial if isinstance(initial, Tensor) else initial[0]).shape[1]
    layout = Layout(batch_sizes, batch, data.shape[0])
    masks = [layout.present.unsqueeze(2)]
    padded, *last = _layers(step, layout.padded(data), initial, *options, False, masks)  # type: ignore[call-arg]
    return layout.packed(padded), *last


_STEPS: dict[Any, Step] = {
    aten.lstm: _lstm,
    aten.gru: _gru,
    aten.rnn_tanh: _plain(torch.tanh),
    aten.rnn_relu: _plain(torch.relu),
}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    overload: partial(layers, step)
    for packet, step in _STEPS.items()
    for overload, layers in ((packet.input, _layers), (packet.data, _packed_layers))
}


@contextmanager
def traced_as_scans(but: Collection[Any] = ()) -> Iterator[None]:
    kernels = {op: torch.no_grad()(DECOMPOSITIONS[op]) for op in DECOMPOSITIONS.keys() - set(but)}
    with traced_as(kernels), warnings.catch_warnings():
        # PyTorch warns about a list that its own recurrent modules keep.
        warnings.filterwarnings("ignore", r"The tensor attributes? \S*_flat_weights")
        yield
