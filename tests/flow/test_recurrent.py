import pytest
import torch
from exir.support import Lambda, assert_runs, assert_same, plan_of
from torch import nn
from torch.export import Dim

import rushlight

LENGTH, BATCH = Dim("length", min=1, max=16), Dim("batch", min=1, max=5)


def test_one_export_runs_every_length():
    calls = [(torch.randn(1, length, 6),) for length in (5, *range(1, 17))]
    assert_runs(nn.LSTM(6, 4, batch_first=True), *calls, dynamic_shapes=({1: LENGTH},))


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"num_layers": 2, "bidirectional": True, "proj_size": 3, "dropout": 0.5}),
        (nn.LSTM, {"bias": False, "proj_size": 2}),
        (nn.GRU, {"bidirectional": True}),
        (nn.GRU, {"num_layers": 2, "bias": False}),
        (nn.RNN, {"nonlinearity": "relu"}),
        (nn.RNN, {"bias": False}),
    ],
)
def test_layers_with_initial_states_and_a_dynamic_batch(kind, options):
    layer = kind(6, 4, **options).eval()
    count = layer.num_layers * (1 + layer.bidirectional)

    def inputs(length, batch):
        h, c = torch.randn(count, batch, layer.proj_size or 4), torch.randn(count, batch, 4)
        return torch.randn(length, batch, 6), (h, c) if kind is nn.LSTM else h

    state = ({1: BATCH}, {1: BATCH}) if kind is nn.LSTM else {1: BATCH}
    calls = inputs(7, 3), inputs(1, 1), inputs(16, 5), inputs(2, 4)
    assert_runs(layer, *calls, dynamic_shapes=({0: LENGTH, 1: BATCH}, state))


def test_an_unbatched_layer_streams_through_a_buffer():
    def function(self, x):
        y, h = self.gru(x, self.h)
        self.h.copy_(h)
        return y

    module = Lambda(function, gru=nn.GRU(6, 4).requires_grad_(False), h=torch.randn(1, 4))
    calls = [(torch.randn(length, 6),) for length in (3, 1, 8)]
    assert_runs(module, *calls, dynamic_shapes=(({0: LENGTH},),))


def test_the_program_does_not_grow_with_a_fixed_length():
    layer, counts = nn.LSTM(6, 4), []
    for x in (torch.randn(3, 2, 6), torch.randn(500, 2, 6)):
        program = rushlight.export(layer, (x,))
        assert_same(rushlight.load(program.buffer)(x), layer(x))
        counts.append(len(plan_of(program).chains[0].instructions))
    assert counts[0] == counts[1]


def test_a_program_that_pytorch_exported_becomes_a_loop():
    layer, x = nn.GRU(6, 4), torch.randn(30, 2, 6)
    program = rushlight.export(torch.export.export(layer, (x,)))
    assert_same(rushlight.load(program.buffer)(x), layer(x))
    assert len(plan_of(program).chains[0].instructions) < 60
