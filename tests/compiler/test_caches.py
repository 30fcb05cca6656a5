"""A key-value cache is updated where it lies, and attention reads only its filled part."""

import pytest
import torch
from oracle import assert_matches, exported
from torch import nn
from torch.export import Dim

import rushlight
from rushlight.errors import ExecutionError

CONTEXT, CHUNK = 300, 40


class Cached(nn.Module):
    def __init__(self, heads, group, width, dtype):
        super().__init__()
        self.group = group
        self.register_buffer("keys", torch.zeros(heads, CONTEXT, width, dtype=dtype))
        self.register_buffer("values", torch.zeros(heads, CONTEXT, width, dtype=dtype))

    def forward(self, q, k, v, start, picks):
        first, count = start.item(), q.shape[1]
        torch._check(first >= 0)
        torch._check(first <= CONTEXT)
        torch._check(first + count <= CONTEXT, lambda: "the cache is full")
        positions = torch.arange(count) + first
        self.keys[:, positions] = k.to(self.keys.dtype)
        self.values[:, positions] = v.to(self.keys.dtype)
        keys, values = (
            each[:, : first + count]
            .to(torch.float32, memory_format=torch.contiguous_format)
            .repeat_interleave(self.group, 0)
            for each in (self.keys, self.values)
        )
        visible = torch.arange(first + count) <= positions[:, None]
        return (torch.where(visible, q @ keys.mT, -torch.inf).softmax(-1) @ values)[:, picks]


def arguments(module, start, count, pick=0):
    heads, _, width = module.keys.shape
    q, k, v = (torch.randn(n, count, width) / 2 for n in (heads * module.group, heads, heads))
    return q, k, v, torch.tensor([start]), torch.tensor([pick, count - 1])


def loaded(module, **options):
    count = {1: Dim("count", min=1, max=CHUNK)}
    program = exported(module, *arguments(module, 0, 5), dynamic=(count, count, count, None, None))
    module.keys.zero_(), module.values.zero_()
    return rushlight.load(program, **options)


@pytest.mark.parametrize(
    ("sizes", "threads"), [((2, 3, 64, torch.float16), 2), ((3, 1, 21, torch.float32), 1)]
)
def test_chunks_and_single_tokens_match(sizes, threads):
    torch.manual_seed(0)
    module = Cached(*sizes)
    model, start = loaded(module, threads=threads), 0
    for count in (1, 40, 2, 1, 3, 9, 40, 40, 37, 40, 40, 1, 5, 1, 39, 1):
        inputs = arguments(module, start, count)
        assert_matches(model(*inputs), module(*inputs))
        start += count
    with pytest.raises(ExecutionError, match="the cache is full"):
        model(*arguments(module, start, 1))
    method = model.methods["forward"]
    assert sum(name.startswith("attention") for name in method.kernels) == 1
    assert method._entry.arena_bytes < module.keys.numel() * 4  # no copy of the cache, or of scores


def test_a_call_that_fails_after_its_update_changes_nothing():
    torch.manual_seed(0)
    module = Cached(2, 2, 16, torch.float32)
    model, inputs = loaded(module), arguments(module, 0, 20)
    assert_matches(model(*inputs), module(*inputs))
    with pytest.raises(ExecutionError, match="index 99 is out of range"):
        model(*arguments(module, 4, 10, pick=99))
    inputs = arguments(module, 20, 3)
    assert_matches(model(*inputs), module(*inputs))


class Ring(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ring", torch.randn(6, 5))
        self.register_buffer("totals", torch.randn(6))

    def forward(self, x, at):
        old = self.ring.clone()
        self.ring[at] = x
        self.totals.index_put_((at,), x[:, 0], accumulate=True)
        self.totals[at[:1]] = self.totals[at[1:2]] * 2
        return old + self.ring, self.totals[at + 1]


def test_the_old_contents_stay_readable_and_repeated_indices_are_undone():
    torch.manual_seed(0)
    module, x = Ring(), torch.randn(3, 5)
    model = rushlight.load(exported(module, x, torch.tensor([0, 1, 2])))
    for at in ([0, 3, 2], [4, 4, 1], [1, 0, 3]):
        with pytest.raises(ExecutionError, match="index 6 is out of range"):
            model(x, torch.tensor([5, 2, 5]))
        assert_matches(model(x, torch.tensor(at)), module(x, torch.tensor(at)))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        return self.embedding(tokens), self.head(self.embedding(tokens).tanh())


@pytest.mark.parametrize(("scheme", "bytes_each"), [(None, 4), ("int8-dynamic", 1), ("int4", 0.57)])
def test_a_tied_table_is_held_once(monkeypatch, scheme, bytes_each):
    tokens = torch.tensor([[0, 999, 17, 512]])
    program = exported(Tied(), tokens, quantize=scheme)
    model = rushlight.load(program)
    assert model.methods["forward"].weight_bytes < 1.25 * bytes_each * 64_000
    monkeypatch.setenv("RUSHLIGHT_SKIP", "share_tables")
    assert_matches(model(tokens), rushlight.load(program)(tokens))
