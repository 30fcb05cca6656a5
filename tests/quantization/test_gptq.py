"""int4 weights that are rounded on samples."""

import itertools

import pytest
import torch
from exir.support import Lambda
from quantization.test_export import decibels
from torch import nn

import rushlight
from rushlight.errors import InputError
from rushlight.quantization.gptq import Moments
from rushlight.quantization.int4 import dequantize_int4, quantize_int4


def correlated(rows, width=64):
    random = torch.Generator().manual_seed(width)
    mixing = torch.randn(width, width, generator=random) * torch.logspace(0, -3, width)[:, None]
    return torch.randn(rows, width) @ mixing


def rounded(weight, inputs=None, **options):
    moments = Moments(weight.shape[1])
    if inputs is not None:
        moments.add([inputs])
    return dequantize_int4(*quantize_int4(weight, feedback=moments.feedback(), **options))


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("outlier", [1, 1e4])
def test_feedback_helps_on_inputs_that_it_has_not_seen(signed, outlier):
    weight, seen, unseen = torch.randn(40, 352), correlated(4000, 352), correlated(200, 352)
    seen[0, 7] *= outlier
    plain, fed = (rounded(weight, x, signed_scales=signed) for x in (None, seen))
    expected = unseen @ weight.T
    assert decibels(unseen @ fed.T, expected) > decibels(unseen @ plain.T, expected) + 4


DEGENERATE = {
    "no rows": lambda x: x[:0],
    "one row": lambda x: x[:1],
    "zeros": torch.zeros_like,
    "one live input": lambda x: x * (torch.arange(64) == 3),
    "equal inputs": lambda x: x[:, :1].expand(-1, 64),
    "NaN": lambda x: x.index_fill(0, torch.tensor(5), torch.nan),
    "overflow": lambda x: x * 1e30,
    "underflow": lambda x: x * 1e-23,
    "one vast input": lambda x: x * torch.where(torch.arange(64) == 3, 1e16, 1e-4),
}


@pytest.mark.parametrize("case", DEGENERATE)
def test_degenerate_inputs_leave_the_weights_close(case):
    weight = torch.randn(40, 64)
    weight[0], weight[1, :32] = 0, 1e-42
    result = rounded(weight, DEGENERATE[case](torch.randn(300, 64)))
    assert decibels(result, weight) > 16 and not result[0].any()


def test_every_layer_gains_from_calibration():
    def forward(m, x):
        both = m.left(x), m.right(x)
        m.total.add_(both[0].sum(0))
        return *both, m.twice(both[0]), m.twice(both[1]), m.odd(x[:, :10])

    layers = {name: nn.Linear(64, 64, bias=False) for name in ("left", "right", "twice")}
    model = Lambda(forward, total=torch.zeros(64), odd=nn.Linear(10, 3), **layers).eval()
    x, samples = correlated(50), correlated(2000).split(50)
    plain, fed = (
        rushlight.load(rushlight.export(model, (x,), quantize="int4", calibration=each).buffer)(x)
        for each in (None, iter(samples))
    )
    assert not model.total.any()
    with torch.no_grad():
        gains = [
            decibels(a, c) - decibels(b, c) for a, b, c in zip(fed, plain, model(x), strict=True)
        ]
    assert min(gains[:4]) > 3 and gains[4] == 0


def test_methods_still_store_a_shared_weight_once():
    table, ids, x = nn.Embedding(2048, 64), torch.arange(4), correlated(500)
    look = Lambda(lambda m, ids: m.table(ids), table=table)
    head = Lambda(lambda m, x: nn.functional.linear(x, m.table.weight), table=table)
    methods = {"look": torch.export.export(look, (ids,)), "head": torch.export.export(head, (x,))}
    plain = rushlight.export(methods, quantize="int4").buffer
    fed = rushlight.export(methods, quantize="int4", calibration={"head": [x]}).buffer
    assert len(fed) == len(plain) < 0.2 * table.weight.nbytes and fed != plain
    assert decibels(rushlight.load(fed).methods["look"](ids), look(ids)) > 16


def test_samples_are_checked_and_an_endless_supply_is_cut_short():
    model, x = nn.Linear(64, 8), correlated(4096)
    program = rushlight.export(model, (x,), quantize="int4", calibration=itertools.repeat(x))
    assert program.quantization.quantized
    with pytest.raises(InputError, match="sample 2 holds NaN"):
        rushlight.export(model, (x,), quantize="int4", calibration=[x, x * torch.nan])
