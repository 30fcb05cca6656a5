"""Packed sequences, against eager PyTorch."""

import pytest
import torch
from exir.support import Lambda, assert_runs, assert_same
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rushlight
from rushlight.errors import ExecutionError, ExportError
from rushlight.exir.unchecked_kernels import CheckingBounds

LENGTH, BATCH = Dim("length", min=1, max=12), Dim("batch", min=1, max=5)


def assert_agrees(module, *calls, dynamic=None):
    program = rushlight.export(module.eval(), calls[0], dynamic_shapes=dynamic and (dynamic,))
    model = rushlight.load(program.buffer)
    for inputs in calls:
        assert_same(model(*inputs), module(*inputs))
    return model


def padded(steps, *lengths):
    """The padding is NaN, which must reach nothing."""
    lengths = torch.tensor(lengths)
    x = torch.randn(len(lengths), steps, 6)
    return x.masked_fill((torch.arange(steps) >= lengths[:, None])[..., None], torch.nan), lengths


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.GRU, {"bidirectional": True}),
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3, "batch_first": True}),
        (nn.RNN, {"nonlinearity": "relu", "bias": False}),
    ],
)
def test_unsorted_lengths_with_a_dynamic_batch_and_length(kind, options):
    def function(self, x, lengths):
        y, state = self.layer(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return pad_packed_sequence(y, batch_first=True, padding_value=-1), state

    calls = padded(7, 3, 7, 5), padded(1, 1), padded(12, 2, 9, 2, 1, 9), padded(4, 1, 1)
    module = Lambda(function, layer=kind(6, 4, **options))
    assert_agrees(module, *calls, dynamic=({0: BATCH, 1: LENGTH}, {0: BATCH}))


def test_initial_states_a_total_length_and_lengths_from_a_mask():
    def function(self, x, mask, h, c):
        packed = pack_padded_sequence(x, mask.sum(0).cpu(), enforce_sorted=False)
        y, state = self.layer(packed, (h, c))
        return pad_packed_sequence(y, total_length=x.shape[0])[0] + x, state

    def inputs(steps, *lengths):
        mask = torch.arange(steps)[:, None] < torch.tensor(lengths)
        return torch.randn(*mask.shape, 6), mask, *torch.randn(2, 2, len(lengths), 3)

    module = Lambda(function, layer=nn.LSTM(6, 3, bidirectional=True))
    both, state = {0: LENGTH, 1: BATCH}, {1: BATCH}
    calls = inputs(7, 3, 6, 5), inputs(1, 1), inputs(12, 12, 1)
    assert_agrees(module, *calls, dynamic=(both, both, state, state))


def test_sorted_lengths_run_on_stock_executorch_too():
    def function(self, x, lengths):
        y, h = self.layer(pack_padded_sequence(x, lengths, batch_first=True))
        return pad_packed_sequence(y), h

    module = Lambda(function, layer=nn.GRU(6, 4, bidirectional=True))
    assert_runs(module, padded(5, 5, 3, 1), padded(5, 2, 2, 2))


@pytest.mark.parametrize("given", [lambda n: [2, 4, 1], lambda n: n.tolist(), list])
def test_lengths_as_a_list(given):
    def function(self, x, lengths):
        packed = pack_padded_sequence(x, given(lengths), True, False)
        return pad_packed_sequence(self.layer(packed)[0])

    x = torch.randn(3, 5, 6)
    calls = (x, torch.tensor([5, 1, 3])), (x, torch.tensor([1, 2, 2]))
    assert_agrees(Lambda(function, layer=nn.RNN(6, 4)), *calls)


def test_layers_between_packing_and_padding():
    def function(self, words, lengths):
        packed = pack_padded_sequence(words, lengths, True, False)
        y, _ = self.first(packed._replace(data=self.embed(packed.data)))
        y, _ = self.second(rnn.PackedSequence(self.norm(y.data), *y[1:]))
        return tuple(y), pad_packed_sequence(y, True)[0].max(1).values

    layers = {"embed": nn.Embedding(9, 6), "norm": nn.BatchNorm1d(4)}
    module = Lambda(function, first=nn.LSTM(6, 4), second=nn.GRU(4, 3), **layers)
    words = torch.randint(9, (3, 5))
    assert_agrees(module, *((words, torch.tensor(n).int()) for n in ([2, 5, 2], [1, 1, 1])))


def test_layers_on_a_result_as_long_as_the_longest_sequence():
    def function(self, x, lengths):
        y, _ = pad_packed_sequence(pack_padded_sequence(x, lengths, True, False), True)
        y = self.encoder(y, src_key_padding_mask=torch.arange(y.size(1)) >= lengths[:, None])
        y = y.transpose(1, 2)
        whole = F.max_pool1d(y, y.size(2)), F.avg_pool1d(y, y.size(2))
        return whole, F.adaptive_avg_pool1d(y, 1), F.max_pool1d(y, 3, 2, 1)

    module = Lambda(function, encoder=nn.TransformerEncoderLayer(6, 2, 8, batch_first=True))
    assert_agrees(module, padded(7, 3, 6), padded(7, 1, 1), padded(7, 7, 2))


def test_the_layers_around_it_can_be_quantized():
    def function(self, x, lengths):
        y, _ = self.layer(pack_padded_sequence(x.nan_to_num(), lengths, True, False))
        return self.head(pad_packed_sequence(y, True)[0])

    module, other = Lambda(function, layer=nn.LSTM(6, 32), head=nn.Linear(32, 8)), padded(9, 1, 8)
    dynamic = (({1: LENGTH}, None),)
    program = rushlight.export(module, padded(5, 3, 4), None, dynamic, quantize="int8-dynamic")
    assert_same(rushlight.load(program.buffer)(*other), module(*other), atol=0.02, rtol=0)


def test_lists_of_sequences():
    def function(self, a, b):
        y, h = self.layer(rnn.pack_sequence([a, b], enforce_sorted=False))
        return rnn.unpack_sequence(y), h, rnn.pad_sequence([a, b], True, 2, "left")

    calls = [(torch.randn(a, 6), torch.randn(b, 6)) for a, b in ((3, 5), (6, 2), (1, 1))]
    dynamic = {0: LENGTH}, {0: Dim("other", min=1, max=8)}
    assert_agrees(Lambda(function, layer=nn.GRU(6, 4)), *calls, dynamic=dynamic)


def test_bad_lengths_fail_the_call():
    def function(x, lengths):
        return pad_packed_sequence(pack_padded_sequence(x, lengths, True), total_length=4)

    x, _ = good = padded(5, 4, 2, 2)
    model = assert_agrees(Lambda(function), good)
    for lengths, complaint in [
        ([3, 2, 0], "at least 1"),
        ([-1, -2, -3], "at least 1"),
        ([6, 2, 1], "greater than the padded length"),
        ([2, 3, 1], "decreasing order"),
        ([5, 3, 1], "total_length"),
    ]:
        with pytest.raises(ExecutionError, match=complaint):
            model(x, torch.tensor(lengths))


def test_pytorch_can_be_made_to_refuse_a_length_beyond_the_padding():
    with CheckingBounds():
        assert len(pack_padded_sequence(torch.ones(2, 3), [3, 1], batch_first=True).data) == 4
        with pytest.raises(IndexError, match="greater than the padded length"):
            pack_padded_sequence(torch.ones(2, 3), [3, 1])


def test_pytorch_gets_its_own_functions_back_after_a_failure():
    before = pack_padded_sequence.__code__, nn.LSTM.forward
    with pytest.raises(ExportError, match="one length"):
        rushlight.export(Lambda(lambda x: pack_padded_sequence(x, [1])), (torch.ones(2, 3),))
    assert (pack_padded_sequence.__code__, nn.LSTM.forward) == before
