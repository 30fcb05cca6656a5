"""NaN and infinity behind a mask reach the rows that they reach in PyTorch, and no others."""

import math

import pytest
import torch
from exir.support import assert_runs
from oracle import TARGET_NAMES, assert_matches, check, exported
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as attend

import rushlight


def masked_attentions(q, k, v, given):
    visible = torch.ones_like(given).tril()
    by_hand = torch.where(visible, q @ k.mT, -math.inf).softmax(-1) @ v
    return (
        attend(q, k, v, is_causal=True),
        attend(q.repeat(1, 2, 1, 1), k, v, is_causal=True, enable_gqa=True, scale=0.2),
        attend(q[0], k[0], v[0], is_causal=True, scale=0.3),
        attend(q, k, v, visible),
        attend(q, k, v, given),
        attend(q, k, v, torch.where(given, 0.5, -math.inf)),
        by_hand,
    )


def inputs(queries, keys):
    given = torch.ones(queries, keys, dtype=torch.bool).tril()
    return torch.randn(1, 2, queries, 24), *torch.randn(2, 1, 2, keys, 24), given


def spoiled_inputs(queries, keys):
    places = {each for each in (1, 15, 16, 255, 256, 511, 512, keys - 1) if 0 < each < keys}
    for place in sorted(places):
        for operand in (1, 2):
            for number in (math.nan, math.inf):
                given = inputs(queries, keys)
                given[operand][0, 1, place, 3] = number
                yield given


def assert_same_rows(model, queries, keys):
    for given in spoiled_inputs(queries, keys):
        assert_matches(model(*given), masked_attentions(*given))


def attention_count(model):
    return sum(name.startswith("attention") for name in model.methods["forward"].kernels)


def test_nan_in_the_last_key_spoils_the_last_row_alone():
    q, k, v, _ = inputs(7, 7)
    k[:, :, -1] = math.nan
    model = check(lambda *x: attend(*x, is_causal=True), q, k, v, targets=TARGET_NAMES)
    assert model(q, k, v).isnan().any(-1)[0, 0].tolist() == [False] * 6 + [True]


@pytest.mark.parametrize("sizes", [(7, 7), (40, 40), (3, 530)])
def test_fixed_lengths(sizes):
    torch.manual_seed(0)
    model = rushlight.load(exported(masked_attentions, *inputs(*sizes)))
    assert attention_count(model) == 7
    assert_same_rows(model, *sizes)


def test_dynamic_lengths():
    torch.manual_seed(0)
    queries, keys = Dim("queries", min=1, max=600), Dim("keys", min=2, max=600)
    dynamic = [{2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}]
    model = rushlight.load(exported(masked_attentions, *inputs(9, 12), dynamic=dynamic))
    assert attention_count(model) == 7
    for sizes in ((1, 20), (5, 5), (33, 17), (530, 530)):
        assert_same_rows(model, *sizes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_types(dtype):
    torch.manual_seed(0)
    q, k, v = (each.to(dtype) for each in inputs(20, 20)[:3])
    k[0, 0, 11, 0] = math.nan
    check(lambda *x: attend(*x, is_causal=True).transpose(1, 2).flatten(2), q, k, v)


def test_a_mask_that_is_known_to_hide_the_last_keys_from_every_query():
    def hiding(q, k, v):
        hidden = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
        return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1) @ v

    torch.manual_seed(0)
    assert attention_count(check(hiding, *inputs(3, 39)[:3], targets=TARGET_NAMES)) == 1


class Causal(torch.nn.Module):
    def forward(self, q, k, v):
        return attend(q, k, v, is_causal=True, enable_gqa=True)


def test_stock_executorch_hides_the_same_keys():
    torch.manual_seed(0)
    calls = [(torch.randn(1, 4, n, 8), *torch.randn(2, 1, 2, n, 8)) for n in (7, 20)]
    for _, k, _ in calls:
        k[:, :, -1] = math.nan
    assert_runs(Causal(), *calls, dynamic_shapes=[{2: Dim("n", min=2, max=20)}] * 3)
