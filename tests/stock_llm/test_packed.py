"""torchao's operators on packed weights, against a recording of its own kernels.

Those run only on Arm. `torchao_kernels.npz` holds what `libexecutorch_kernels_torchao.so`, from
ExecuTorch 1.7's AArch64 wheel, did with random numbers under QEMU. A linear case is named by its
layout, bits and group, and has the bytes that torchao packed, its result for `x`, and rows 10 and 3
of the weights. An embedding case has random bytes, and the rows that torchao read from them.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
from stock_llm.test_operators import stock_file

import rushlight

RECORDED = {
    name: torch.from_numpy(array)
    for name, array in np.load(Path(__file__).with_name("torchao_kernels.npz")).items()
}
LINEAR = sorted({name.split("/")[1] for name in RECORDED if name.startswith("linear/")})
WIDTHS = range(1, 9)
SIGNATURES = {
    "_linear_8bit_act_{}bit_weight": (
        "Tensor x, Tensor packed, int group, int n, int k",
        lambda x, packed, group, n, k: x.new_empty(x.shape[0], n),
    ),
    "_shared_embedding_{}bit": (
        "Tensor packed, int group, int n, int k, Tensor ids",
        lambda packed, group, n, k, ids: ids.new_empty(ids.shape[0], k, dtype=torch.float32),
    ),
    "_embedding_{}bit": (
        "Tensor packed, int n, int k, Tensor scales, Tensor zeros, Tensor ids",
        lambda packed, n, k, scales, zeros, ids: scales.new_empty(ids.shape[0], k),
    ),
}


@pytest.fixture(scope="module", autouse=True)
def declared_operators():
    library = torch.library.Library("torchao", "FRAGMENT")
    for pattern, (arguments, shaped) in SIGNATURES.items():
        for name in map(pattern.format, WIDTHS):
            library.define(f"{name}({arguments}) -> Tensor")
            library.define(f"{name}.out({arguments}, *, Tensor(a!) out) -> Tensor(a!)")
            library.impl(name, shaped, "Meta")
    yield library


class Linear(torch.nn.Module):
    def __init__(self, cases, damage=torch.clone):
        super().__init__()
        self.cases = {case: damage(RECORDED[f"linear/{case}/packed"]) for case in cases}

    def forward(self, x, ids):
        results = {}
        for case, packed in self.cases.items():
            _, bits, group = case.split("-")
            linear = getattr(torch.ops.torchao, f"_linear_8bit_act_{bits}bit_weight")
            shared = getattr(torch.ops.torchao, f"_shared_embedding_{bits}bit")
            sizes = int(group), 11, 128
            results[case] = linear(x, packed, *sizes), shared(packed, *sizes, ids)
        return results


class Embeddings(torch.nn.Module):
    def forward(self, ids):
        results = []
        for bits in WIDTHS:
            packed, scales, zeros = (
                RECORDED[f"embedding/{bits}/{part}"] for part in ("packed", "scales", "zeros")
            )
            look_up = getattr(torch.ops.torchao, f"_embedding_{bits}bit")
            results.append(look_up(packed, 2, 352, scales, zeros, ids))
        return results


INPUTS = RECORDED["x"], torch.tensor([10, 3])


def test_linear_layers_and_their_shared_embeddings_in_every_layout():
    rows = {0: torch.export.Dim("rows", max=40)}
    model = rushlight.load(stock_file(Linear(LINEAR), INPUTS, (rows, None)))
    for count in (3, 1):
        for case, (result, looked_up) in model(INPUTS[0][:count], INPUTS[1]).items():
            expected = RECORDED[f"linear/{case}/result"][:count]
            torch.testing.assert_close(result, expected, atol=1e-4, rtol=0, msg=case)
            assert torch.equal(looked_up, RECORDED[f"linear/{case}/rows"]), case


def test_embeddings_in_every_width_and_size_of_chunk():
    ids = torch.tensor([1, 0, 1])
    model = rushlight.load(stock_file(Embeddings(), (ids,)))
    for bits, result in zip(WIDTHS, model(ids), strict=True):
        assert torch.equal(result, RECORDED[f"embedding/{bits}/rows"][ids]), bits
    with pytest.raises(rushlight.Error, match="index 2 is out of range"):
        model(ids + 1)


@pytest.mark.parametrize(
    "damage",
    [lambda packed: packed[:-16].clone(), lambda packed: packed.index_fill(0, torch.tensor(20), 4)],
    ids=["size", "header"],
)
def test_an_unknown_layout_is_refused_with_what_to_export_instead(damage):
    file = stock_file(Linear(["kleidi8-4-32"], damage), INPUTS)
    with pytest.raises(rushlight.Error, match=r"torchao::_.*4bit.*qmode 8da4w"):
        rushlight.load(file)
