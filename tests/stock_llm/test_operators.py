"""The `llama` operators, each against ExecuTorch's own kernel."""

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401 (registers the operators)
import pytest
import torch
from executorch.exir import EdgeCompileConfig, to_edge
from exir.support import Stock
from oracle import assert_matches
from torch.export import Dim

import rushlight

llama = torch.ops.llama
BATCH, CAPACITY, HEADS, WIDTH = 2, 300, 2, 12


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("keys", "values", "ring"):
            self.register_buffer(name, torch.zeros(BATCH, CAPACITY, HEADS, WIDTH))

    def forward(self, query, new, position, places, mask):
        start, keys, values = position.item(), self.keys, self.values
        count = query.shape[1]
        both = llama.sdpa_with_kv_cache(
            query, new, new.sin(), keys, values, start, count, None, 0, True
        )
        llama.update_cache_with_indices(new, self.ring, start, places)
        return (
            both,
            llama.custom_sdpa(query, keys, values, start, None, 0, False, 0.7),
            llama.custom_sdpa(query, self.ring, values, 0, mask, 0, False),
        )


def stock_file(module, inputs, dynamic=None):
    traced = torch.export.export(module, inputs, dynamic_shapes=dynamic)
    edge = to_edge(traced, compile_config=EdgeCompileConfig(_check_ir_validity=False))
    return edge.to_executorch().buffer


def step(start, count):
    places = torch.stack([torch.randperm(CAPACITY)[:count] for _ in range(BATCH)])
    mask = torch.randn(count, CAPACITY).masked_fill(torch.rand(count, CAPACITY) < 0.5, -torch.inf)
    query, new = (torch.randn(BATCH, count, heads, WIDTH) for heads in (3 * HEADS, HEADS))
    return query, new, torch.tensor([start]), places, mask


@pytest.fixture(scope="module")
def attending():
    n = Dim("n", max=140)
    return stock_file(Attending(), step(0, 3), ({1: n}, {1: n}, None, {1: n}, {0: n}))


def test_caches_fill_to_the_last_position_and_can_be_rewound(attending):
    ours, eager = rushlight.load(attending), Attending()
    for start, count in (0, 5), (5, 1), (6, 140), (146, 130), (276, 23), (299, 1), (3, 2):
        inputs = step(start, count)
        assert_matches(ours(*inputs), eager(*inputs))
    assert sum(name.startswith("attention") for name in ours.methods["forward"].kernels) >= 3


def test_positions_outside_the_cache_are_refused_and_change_nothing(attending):
    ours, eager = rushlight.load(attending), Attending()
    for start in 299, -1, 2**63 - 1:
        with pytest.raises(rushlight.Error, match=f"2 tokens from position {start} do not fit"):
            ours(*step(start, 2))
    query, new, start, places, mask = step(0, 2)
    with pytest.raises(rushlight.Error, match=r"index \d+ is out of range"):
        ours(query, new, start, places + CAPACITY, mask)
    inputs = step(2, 3)
    assert_matches(ours(*inputs), eager(*inputs))


class Updating(torch.nn.Module):
    def forward(self, new, cache):
        llama.update_cache(new, cache, 2)
        return cache + 1


def test_a_cache_that_is_an_input_changes_for_the_caller():
    new, cache = torch.ones(1, 2, 1, 3, dtype=torch.int8), torch.zeros(1, 5, 1, 3, dtype=torch.int8)
    ours = rushlight.load(stock_file(Updating(), (new, cache.clone())))
    result = ours(new, cache)
    assert cache[0, :, 0, 0].tolist() == [0, 0, 1, 1, 0]
    assert_matches(result, cache + 1)


class Quantized(torch.nn.Module):
    def forward(self, *operands):
        def attend(heads_first):
            given = [x.transpose(1, 2).contiguous() if heads_first else x for x in operands]
            options = 4, None, 0, True, None
            return llama.custom_quantized_sdpa(*given[:3], *options, *given[3:], heads_first)

        return attend(False), attend(True)


def test_quantized_attention_in_both_layouts():
    shapes = (1, 3, 4), (1, 9, 2), (1, 9, 2)
    inputs = [torch.randint(-128, 128, (*shape, 16), dtype=torch.int8) for shape in shapes]
    for shape in shapes:
        inputs += [torch.randint(-9, 9, (*shape, 1), dtype=torch.int8), torch.rand(*shape, 1) / 50]
    file = stock_file(Quantized(), tuple(inputs))
    assert_matches(rushlight.load(file)(*inputs), Stock(file)(*inputs))
