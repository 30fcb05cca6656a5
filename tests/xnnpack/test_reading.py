"""Files that ExecuTorch wrote give PyTorch's answers, and compile as well as our own."""

import pytest
import torch
from exir.support import Lambda, Stock
from oracle import assert_matches
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from xnnpack.cases import After, common, convolved, module, pictures, static
from xnnpack.support import assert_right, delegated_nodes, lowered_by_stock, written_by_us

import rushlight


def test_static_operators():
    model = module(
        static()
        | {
            "gelu": lambda x, y: F.gelu(x),
            "amax": lambda x, y: x.amax(2, keepdim=True),
            "output padding": nn.ConvTranspose2d(6, 4, 3, 2, 1, 1),
            "matrices": lambda x, y: x[0, 0] @ y[0, 1].T,
            "scalars": lambda x, y: x * y.amax() + 1,
            "channel cat": convolved(lambda h, x: torch.cat([h, x], 1)),
            "channel pad": convolved(lambda h, x: F.pad(h, (1, 0, 2, 3))),
        }
    )
    inputs = pictures()
    program = lowered_by_stock(model, inputs).buffer
    assert len(set(delegated_nodes(program))) >= 40
    assert_right(rushlight.load(program), model, inputs)


@pytest.mark.parametrize("delegate", [True, False])
def test_dynamic_pictures(delegate):
    chosen = ["add", "softmax", "permute", "pad", "prelu", "depthwise", "transposed", "block"]
    chosen += ["residual", "mean", "max pool", "cat 3"]
    model = module({name: common()[name] for name in chosen})
    sizes = {0: Dim("n", max=3), 2: Dim("h", min=7, max=12), 3: Dim("w", min=6, max=11)}
    loaded = rushlight.load(lowered_by_stock(model, pictures(), (sizes, sizes), delegate).buffer)
    assert_right(loaded, model, pictures(), pictures(1, 7, 11), pictures(3, 12, 6))
    with pytest.raises(rushlight.Error, match="size 13 on axis 2"):
        loaded(*pictures(1, 13, 8))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(10, 32), nn.LayerNorm(32)
        self.projections = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, ids):
        x = self.embedding(ids)
        heads = (p(x).unflatten(-1, (2, 16)).transpose(1, 2) for p in self.projections[:3])
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return self.norm(x + F.gelu(self.projections[3](mixed)))


def kernels(program):
    return sorted(rushlight.load(program).methods["forward"].kernels)


@pytest.mark.parametrize("delegate", [True, False])
def test_dynamic_sequences(delegate):
    model = module({"encoder": Encoder()})
    calls = [(torch.randint(10, shape),) for shape in [(2, 5), (1, 2), (3, 20)]]
    sizes = ({0: Dim("n", max=3), 1: Dim("length", max=20)},)
    program = lowered_by_stock(model, calls[0], sizes, delegate).buffer
    assert_right(rushlight.load(program), model, *calls)
    assert any(name.startswith("attention") for name in kernels(program))


def test_delegates_compile_to_the_kernels_of_our_own_files():
    block = nn.Sequential(
        *(nn.Conv2d(6, 16, 1), nn.BatchNorm2d(16), nn.ReLU6()),
        *(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6(), nn.Conv2d(16, 6, 1)),
    )
    for layer, inputs in [
        (After(block, torch.add), pictures()[:1]),
        (Encoder(), (torch.randint(10, (1, 12)),)),
    ]:
        model = module({"layer": layer})
        expected = kernels(written_by_us(model, inputs, backend=None))
        assert kernels(lowered_by_stock(model, inputs).buffer) == expected
        assert kernels(written_by_us(model, inputs)) == expected


def test_half_precision():
    names = ["add", "softmax", "block", "depthwise", "transposed", "linear", "bmm", "mean"]
    model = module({name: static()[name] for name in names}, torch.float16)
    inputs = pictures(dtype=torch.float16)
    program = lowered_by_stock(model, inputs).buffer
    assert {"Conv2d", "FullyConnected"} <= set(delegated_nodes(program))
    assert_right(rushlight.load(program), model, inputs, tolerance=4e-3)


def test_channels_last_arguments():
    model = module({"residual": convolved(torch.add), "between": convolved(lambda h, x: -h.erf())})
    inputs = (pictures()[0].contiguous(memory_format=torch.channels_last),)
    assert_right(rushlight.load(lowered_by_stock(model, inputs).buffer), model, inputs)


def test_axes_of_size_one_that_two_orders_fit():
    layers = nn.Conv2d(1, 4, 1), nn.Conv2d(3, 1, 1), nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 3)
    shapes = (1, 1, 6, 9), (1, 3, 6, 9), (2, 3, 1, 1), (1, 3, 3, 9)
    inputs = tuple(torch.randn(shape).to(memory_format=torch.channels_last) for shape in shapes)
    model = Lambda(
        lambda self, *given: [layer(x) for layer, x in zip(self.layers, given, strict=True)],
        layers=nn.ModuleList(layers),
    )
    loaded = rushlight.load(lowered_by_stock(model, inputs).buffer)
    assert_matches(loaded(*inputs), model(*inputs))


def test_constants_in_a_ptd(tmp_path):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower
    from executorch.exir.passes.external_constants_pass import (
        delegate_external_constants_pass_unlifted,
    )

    model, inputs = nn.Linear(8, 3), pictures()[:1]
    unlifted = torch.export.export(model, inputs).module()
    delegate_external_constants_pass_unlifted(unlifted, gen_tag_fn=lambda node: "model")
    traced = torch.export.export(unlifted, inputs)
    program = to_edge_transform_and_lower(
        traced, partitioner=[XnnpackPartitioner()]
    ).to_executorch()
    program.write_tensor_data_to_file(str(tmp_path))
    loaded = rushlight.load(program.buffer, data=tmp_path / "model.ptd")
    assert_matches(loaded(*inputs), model(*inputs))
    assert_matches(Stock(program, tmp_path / "model.ptd")(*inputs), model(*inputs))
    with pytest.raises(rushlight.Error, match=r"\.ptd"):
        rushlight.load(program.buffer)
