"""Packed sequences, written so that they can be traced. PyTorch's own read the lengths in C++.

A packed sequence holds the first step of every sequence, longest first, then every second step,
and so on. Its `batch_sizes` say how many sequences each step has.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import rnn
from torch.nn.utils.rnn import PackedSequence
from torch.utils.weak import WeakTensorKeyDictionary

# The first of the batch sizes is data to PyTorch, but here it is a size of the padded input.
BATCHES = WeakTensorKeyDictionary()


class Layout:
    """Where each step of each sequence lies among the packed rows."""

    def __init__(self, batch_sizes: Tensor, batch: Any, rows: Any) -> None:
        sequences, counts = torch.arange(batch), batch_sizes.unsqueeze(1)
        self.present = sequences < counts
        self._places = torch.where(self.present, counts.cumsum(0) - counts + sequences, rows)
        self._rows = rows

    def padded(self, data: Tensor, value: float = 0) -> Tensor:
        """Shaped (steps, batch, ...). The place after the last row has `value`."""
        return torch.cat([data, data.new_full((1, *data.shape[1:]), value)])[self._places]

    def packed(self, padded: Tensor) -> Tensor:
        def sources(coordinate: Tensor) -> Tensor:
            # All of the padding lands on one spare row.
            spare = coordinate.new_zeros(self._rows + 1)
            return spare.index_put([self._places], coordinate).narrow(0, 0, self._rows)

        steps, batch = self._places.shape
        return padded[sources(torch.arange(steps).unsqueeze(1)), sources(torch.arange(batch))]


def _size(count: Tensor, most: Any) -> Any:
    size = count.item()
    torch._check(size >= 1)
    torch._check(size <= most)
    return size


def pack_padded_sequence(
    input: Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    x = input.transpose(0, 1) if batch_first else input
    steps, batch = x.shape[:2]
    listed = None if torch.is_tensor(lengths) else list(lengths)
    lengths = (lengths if listed is None else _as_vector(listed)).long()
    torch._check(lengths.dim() == 1, lambda: "the lengths must be a vector")
    torch._check(lengths.shape[0] == batch, lambda: "each sequence needs one length")
    torch._assert_async((lengths > 0).all(), "a packed sequence's length must be at least 1")
    torch._assert_async((lengths <= steps).all(), "a length is greater than the padded length")

    order = None
    if enforce_sorted:
        previous = lengths[(torch.arange(batch) - 1).clamp(min=0)]
        message = "the lengths must be in decreasing order, unless enforce_sorted=False"
        torch._assert_async((lengths <= previous).all(), message)
    else:
        lengths, order = lengths.sort(descending=True)
        x = x.index_select(1, order)

    if listed and all(isinstance(length, int) for length in listed):
        longest, rows = max(listed), sum(listed)
    else:
        longest, rows = _size(lengths.max(), steps), _size(lengths.sum(), steps * batch)
    batch_sizes = (torch.arange(longest).unsqueeze(1) < lengths).sum(1)
    BATCHES[batch_sizes] = batch
    return PackedSequence(Layout(batch_sizes, batch, rows).packed(x), batch_sizes, order)


def _as_vector(numbers: Sequence[Any]) -> Tensor:
    """`torch.as_tensor` would fix a length that is a size, or comes from data."""
    return torch.tensor([each.item() if torch.is_tensor(each) else each for each in numbers])


def _batch_of(sequence: PackedSequence) -> Any:
    if sequence.batch_sizes not in BATCHES:  # The model did not pack it.
        BATCHES[sequence.batch_sizes] = _size(sequence.batch_sizes[0], sequence.data.shape[0])
    return BATCHES[sequence.batch_sizes]


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: Any = None,
) -> tuple[Tensor, Tensor]:
    data, batch_sizes, _, unsorted = sequence
    if total_length is not None:
        longest = batch_sizes.shape[0]
        message = "total_length is less than the length of the longest sequence"
        steps = torch.arange(total_length)
        torch._assert_async(torch.scalar_tensor(total_length - longest) >= 0, message)
        batch_sizes = torch.where(steps < longest, batch_sizes[steps.clamp(max=longest - 1)], 0)
    layout = Layout(batch_sizes, _batch_of(sequence), data.shape[0])
    padded, lengths = layout.padded(data, padding_value), layout.present.sum(0)
    padded = padded.transpose(0, 1) if batch_first else padded
    if unsorted is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, unsorted), lengths[unsorted]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [each.shape[0] for each in sequences]
    return pack_padded_sequence(rnn.pad_sequence(list(sequences)), lengths, False, enforce_sorted)


def _run_packed(layer: nn.RNNBase, sequence: PackedSequence, given: Any) -> Any:
    data, batch_sizes, order, unsorted = sequence
    batch, is_lstm = _batch_of(sequence), isinstance(layer, nn.LSTM)
    layer._update_flat_weights()
    if given is None:
        count = layer.num_layers * (1 + layer.bidirectional)
        given = data.new_zeros(count, batch, layer.proj_size or layer.hidden_size)
        given = (given, data.new_zeros(count, batch, layer.hidden_size)) if is_lstm else given
    one_step = (batch, 1) if layer.batch_first else (1, batch)
    layer.check_forward_args(data.new_empty(*one_step, *data.shape[1:]), given, None)
    output, *last = getattr(torch.ops.aten, layer.mode.lower()).data(
        data,
        batch_sizes,
        layer.permute_hidden(given, order),
        layer._flat_weights,
        layer.bias,
        layer.num_layers,
        layer.dropout,
        layer.training,
        layer.bidirectional,
    )
    state: Any = tuple(last) if is_lstm else last[0]
    return sequence._replace(data=output), layer.permute_hidden(state, unsorted)


def forward(usual: Callable[..., Any], layer: nn.RNNBase, input: Any, hx: Any = None) -> Any:
    return (_run_packed if isinstance(input, PackedSequence) else usual)(layer, input, hx)
