"""Our XNNPACK files give PyTorch's answers on stock ExecuTorch, and when read back."""

import logging
import random

import pytest
import torch
from click.testing import CliRunner
from exir.support import Lambda, Stock
from oracle import assert_matches
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from xnnpack.cases import After, common, convolved, module, pictures, static
from xnnpack.support import (
    assert_right,
    assert_right_on_both,
    calls_of,
    delegated_nodes,
    portable_operators,
    written_by_us,
)

import rushlight
from rushlight.backends.xnnpack import ConfigPrecisionType, XnnpackPartitioner
from rushlight.cli.main import commands
from rushlight.exir import to_edge
from rushlight.exir.backend import to_backend


def test_static_operators_are_all_delegated():
    row = torch.randn(8)
    cases = static() | {
        "gelu": lambda x, y: F.gelu(x),
        "tanh gelu": lambda x, y: F.gelu(x * 3, approximate="tanh"),
        "selu": lambda x, y: F.selu(x),
        "cube": lambda x, y: x**3,
        "alpha": lambda x, y: torch.sub(x, y, alpha=2.5),
        "two clamps": lambda x, y: (x * y).relu().clamp(-1, 0.5),
        "clamped quotient": lambda x, y: (x / (y.abs() + 1)).relu(),
        "clamped average": lambda x, y: F.avg_pool2d(x, 2).relu(),
        "crop": lambda x, y: F.pad(x, (-1, 2, 1, -3)),
        "one slope": nn.PReLU(),
        "counted padding": lambda x, y: F.avg_pool2d(x, 3, 1, 1),
        "output padding": nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, dilation=2),
        "transposed line": nn.Sequential(nn.Flatten(2), nn.ConvTranspose1d(6, 2, 3, 2, 1, 1)),
        "transposed norm": nn.Sequential(nn.ConvTranspose2d(6, 6, 2, groups=3), nn.BatchNorm2d(6)),
        "depthwise norm": nn.Sequential(nn.Conv2d(6, 12, 3, groups=6), nn.BatchNorm2d(12)),
        "linear norm": nn.Sequential(nn.Flatten(), nn.Linear(432, 5), nn.BatchNorm1d(5)),
        "norm of rows": nn.Sequential(nn.Flatten(2), nn.Linear(72, 6), nn.BatchNorm1d(6)),
        "late norm": nn.Sequential(nn.Conv2d(6, 3, 1), nn.ReLU(), nn.BatchNorm2d(3, affine=False)),
        "shared result": convolved(lambda h, x: h.relu() - h),
        "shared view": convolved(lambda h, x: h.mT.relu().mT - h),
        "shared norm": nn.Sequential(nn.Conv2d(6, 6, 1), After(nn.BatchNorm2d(6), torch.sub)),
        "channel softmax": convolved(lambda h, x: h.softmax(1)),
        "channel slice": convolved(lambda h, x: h[:, 1:3, :, 2:]),
        "channel pad": convolved(lambda h, x: F.pad(h, (1, 0, 2, 3, 0, 1))),
        "channel cat": convolved(lambda h, x: torch.cat([x, h] * 4, -2)),
        "constant row": convolved(lambda h, x: h * row),
        "varying row": convolved(lambda h, x: h + x[0, 0, 0]),
        "gate": convolved(lambda h, x: h * h.mean((2, 3), keepdim=True).sigmoid()),
        "flat mean": lambda x, y: x.mean((-1, -2)).exp(),
        "split": lambda x, y: torch.mul(*x.chunk(2, 1)),
        "matrices": lambda x, y: x[0, 0] @ y[0, 1].T,
        "varying weights": lambda x, y: F.linear(x, y[0, 0], y[0, 0, :, 0]),
        "addmm": lambda x, y: torch.addmm(x[0, 0, :8], x[0, 1].T, y[0, 0]),
        "broadcast product": lambda x, y: x @ y[:1, :, :8],
        "squared matrices": lambda x, y: (a := x[..., :6, :6].permute(0, 3, 1, 2)) @ a,
        "attention": lambda x, y: F.scaled_dot_product_attention(x, y, y * 2),
        "doubled": lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear"),
    }
    model, inputs = module(cases), pictures()
    program = written_by_us(model, inputs)
    assert_right_on_both(program, model, inputs)
    assert not portable_operators(program)


def test_dynamic_sizes():
    model = module(
        common()
        | {
            "product": lambda x, y: x @ y.mT,
            "channel slice": convolved(lambda h, x: h[:, 1:3]),
            "channel linear": After(nn.Conv2d(6, 4, 1), lambda h, x: F.gelu(h.movedim(1, -1))),
        }
    )
    sizes = {0: Dim("n", max=3), 2: Dim("h", min=7, max=12), 3: Dim("w", min=6, max=11)}
    program = written_by_us(model, pictures(), (sizes, sizes))
    assert_right_on_both(program, model, pictures(), pictures(1, 7, 11), pictures(3, 12, 6))
    assert not portable_operators(program)


def test_a_transformer_of_any_length():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, "gelu", batch_first=True)
    model = module({"layer": layer, "tail": lambda x: x[:, 1:].exp()[:, -1]})
    calls = [(torch.randn(1, length, 8),) for length in (5, 3, 20)]
    program = written_by_us(model, calls[0], ({1: Dim("length", min=3, max=20)},))
    assert_right_on_both(program, model, *calls)
    assert {"Softmax", "BatchMatrixMultiply", "Gelu"} <= set(delegated_nodes(program))


def test_half_precision():
    model, inputs = module(static(), torch.float16), pictures(dtype=torch.float16)
    program = written_by_us(model, inputs)
    assert_right_on_both(program, model, inputs, tolerance=1e-2)
    assert not portable_operators(program)


def test_what_xnnpack_would_get_wrong_stays_outside():
    hidden, matrix = torch.ones(9, 9, dtype=torch.bool).tril(-1), torch.randn(8, 8)
    cases = {
        "integers": lambda x, y: x.int() + y.int(),
        "mixed types": lambda x, y: x * y.double(),
        "scalar": lambda x, y: x.amax().exp(),
        "by a scalar": lambda x, y: x * y.sum(),
        "empty": lambda x, y: x[:0].exp(),
        "rank 7": lambda x, y: x[None, None, None].exp(),
        "crossed limits": lambda x, y: x.clamp(1, -1),
        "step": lambda x, y: x[..., ::2].contiguous(),
        "positions": lambda x, y: F.max_pool2d(x, 2, return_indices=True)[1],
        "gaps": lambda x, y: F.max_pool2d(x, 2, 3),
        "divisor": lambda x, y: F.avg_pool2d(x, 2, divisor_override=3),
        "rounded scale": lambda x, y: F.interpolate(x, scale_factor=1.3, mode="bilinear"),
        "masked row": lambda x, y: F.scaled_dot_product_attention(x, y, y, hidden),
        "computed filter": lambda x, y: F.conv2d(x, y[:, :, :3, :3]),
        "weights of two calls": lambda x, y: (x @ (shared := matrix.T)).erf() @ shared,
        "only constants": lambda x, y: matrix.T * 2,
        "unchanged": lambda x, y: x.permute(0, 1, 2, 3).clone(),
        "twice": lambda x, y: (x.mT.mT + 0).clone(),
    }
    model, inputs = module(cases), pictures()
    assert_right_on_both(written_by_us(model, inputs), model, inputs)


def test_layers_are_folded_and_transposed_only_at_the_edges():
    block = nn.Sequential(
        *(nn.Conv2d(6, 8, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6()),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.Hardswish()),
        nn.Conv2d(8, 6, 1),
    )
    model = nn.Sequential(After(block, lambda h, x: (x + h).relu()), nn.MaxPool2d(2)).eval()
    layers = ["Conv2d", "DepthwiseConv2d", "Hardswish", "Conv2d", "Add", "MaxPooling2d"]
    program = written_by_us(model, pictures()[:1])
    assert calls_of(program) == [["StaticTranspose", *layers, "StaticTranspose"]]


SEEDS = [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 50))]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed):
    """XNNPACK rewrites the graphs that it loads, so neighbours matter as much as operators."""
    filters, matrix, row = torch.randn(4, 4, 3, 3) / 6, torch.randn(4, 4) / 2, torch.randn(4)
    steps = [
        *(torch.add, torch.sub, torch.maximum, torch.minimum),
        *(lambda a, b: a.erf(), lambda a, b: a.atan()),  # not delegated
        *(lambda a, b: a.relu(), lambda a, b: a.clamp(-0.5, 1), lambda a, b: a.clone()),
        *(lambda a, b: a.mT, lambda a, b: a.permute(0, 3, 1, 2), lambda a, b: a.transpose(0, 1)),
        *(lambda a, b: a * 1.0, lambda a, b: a + 0.0, lambda a, b: a * row, lambda a, b: a / 2),
        *(lambda a, b: a * b.sigmoid(), lambda a, b: a.tanh() ** 2, lambda a, b: -a),
        lambda a, b: a @ b.tanh() / 4,
        lambda a, b: a @ matrix,
        lambda a, b: F.linear(a, matrix, row),
        lambda a, b: a.softmax(1),
        lambda a, b: a - b.mean((2, 3), keepdim=True),
        lambda a, b: F.conv2d(a, filters, row, padding=1),
        lambda a, b: F.conv2d(F.pad(a, (2, 0, 1, 1)), filters),
        lambda a, b: F.batch_norm(a, row, row.abs() + 1),
        lambda a, b: F.max_pool2d(a, 3, 1, 1),
        lambda a, b: F.avg_pool2d(a, 3, 1, 1),
        lambda a, b: a.flatten(1).reshape_as(b),
        lambda a, b: torch.cat(a.chunk(2, 1)[::-1], 1),
        lambda a, b: torch.cat([a[:1], b[1:]]),
    ]

    def graph(*inputs):
        choices, values = random.Random(seed), list(inputs)
        for _ in range(60):
            values.append(choices.choice(steps)(*choices.choices(values[-4:], k=2)))
        return [value.contiguous() for value in values[1::5]]

    inputs = torch.randn(4, 4, 4, 4), torch.randn(4, 4, 4, 4)
    program = written_by_us(Lambda(graph), inputs)
    for run in (Stock(program), rushlight.load(program)):
        assert_matches(run(*inputs), graph(*inputs), 1e-4)


def test_state_is_not_frozen_into_a_delegate():
    model = Lambda(lambda self, x: self.total.add_(x * 2).exp(), total=torch.zeros(3))
    program, x = written_by_us(model, (torch.ones(3),)), torch.ones(3)
    assert "Exp" in delegated_nodes(program)
    for run in (Stock(program), rushlight.load(program)):
        for count in (1, 2):
            assert_matches(run(x), torch.exp(2 * count * x))


def test_weights_in_a_ptd(tmp_path):
    model, inputs = module({"block": common()["block"]}), pictures()
    pte, ptd = tmp_path / "model.pte", tmp_path / "model.ptd"
    rushlight.export(model, inputs, backend="xnnpack").save(pte, external_weights=True)
    assert_right(rushlight.load(pte), model, inputs)
    assert_right(Stock(pte, ptd), model, inputs)
    ptd.unlink()
    with pytest.raises(rushlight.Error, match=r"model\.ptd"):
        rushlight.load(pte)


def test_the_command_line(tmp_path):
    source, output = tmp_path / "model.pt2", tmp_path / "model.pte"
    torch.export.save(torch.export.export(nn.Linear(3, 2), (torch.ones(1, 3),)), source)
    arguments = ["export", str(source), "--backend", "xnnpack", "-o", str(output)]
    result = CliRunner().invoke(commands, arguments)
    assert result.exit_code == 0, result.output
    assert calls_of(output.read_bytes()) == [["FullyConnected"]]


def test_options(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # ExecuTorch installs one when imported.
    model = module({"layers": nn.Sequential(nn.Linear(8, 4), nn.Tanh(), nn.Softmin(-1))})
    inputs = pictures()
    traced = torch.export.export(model, inputs)

    def calls(**options):
        program = rushlight.export(traced, backend=XnnpackPartitioner(**options)).buffer
        assert_right(Stock(program), model, inputs)
        return [call for call in calls_of(program) if isinstance(call, list)]

    assert calls(per_op_mode=True) == [["FullyConnected"], ["Tanh"], ["Negate"], ["Softmax"]]
    assert calls(config_precisions=ConfigPrecisionType.STATIC_QUANT) == []
    assert "stays" not in capsys.readouterr().err
    assert calls(configs=[torch.ops.aten.tanh.default], verbose=True) == [["Tanh"]]
    assert "aten.neg.default 'in layers.0.2' stays" in capsys.readouterr().err
    with pytest.raises(rushlight.Error, match="erf"):
        XnnpackPartitioner(configs=[torch.ops.aten.erf.default])
    with pytest.raises(rushlight.Error, match=r"xnnpack.*'xnpack'"):
        rushlight.export(traced, backend="xnpack")


def test_lowering_a_whole_program_names_what_cannot_run():
    edge = to_edge(torch.export.export(Lambda(lambda x: x.exp().erf()), (torch.ones(2),)))
    with pytest.raises(rushlight.Error, match=r"aten\.erf\.default"):
        to_backend("XnnpackBackend", edge.exported_program(), [])
