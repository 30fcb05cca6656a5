"""Libraries for microcontrollers, linked by GCC and run on QEMU's boards."""

import random
import re
import shlex

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from oracle import exported
from quantization import test_kernels as layers
from selection import slow_except
from standalone.programs import saved
from standalone.running import STRICT, answers
from targets.machines import tool
from torch import nn

import rushlight
from benchmarks import boards, microcontrollers, models
from rushlight.cli.main import commands
from rushlight.errors import UnsupportedError
from rushlight.standalone import build
from rushlight.standalone.microcontrollers import BOARDS

KINDS = ["cortex-m4", "cortex-m55", "riscv32"]
"""One for each form of the integer dot."""


def written(folder, program):
    (folder / "model.pte").write_bytes(program)
    return folder / "model.pte"


def run_example(path, target, inputs, **options):
    """The example's results and Python's, by the commands at the top of the example."""
    folder, inputs = path.parent, [np.asarray(x) for x in inputs]
    build(path, target, folder, name="net", **options)
    link, run = re.findall(r"^ \*   (.*)", (folder / "net_example.c").read_text(), re.M)
    tool(folder, *shlex.split(link), *STRICT)
    for number, array in enumerate(inputs):
        array.tofile(folder / f"{number}.bin")
    expected = flat(answers(path, inputs))
    names = [f"{number}.bin" for number in range(len(inputs) + len(expected))]
    tool(folder, *shlex.split(run)[:-1], " ".join(names))
    pairs = zip(names[len(inputs) :], expected, strict=True)
    return [np.fromfile(folder / name, e.dtype).reshape(e.shape) for name, e in pairs], expected


def flat(results):
    return results[0] if isinstance(results[0], list) else results


def check(path, target, inputs, **options):
    for found, wanted in zip(*run_example(path, target, inputs, **options), strict=True):
        allowed = 1e-5 * abs(wanted).max() if wanted.dtype.kind in "fc" else 0
        np.testing.assert_allclose(found, wanted, atol=allowed, rtol=0)


@pytest.mark.parametrize(
    ("name", "target", "cpu"),
    [
        *(("int8", target, None) for target in BOARDS),
        *((name, target, None) for name in ("mixture", "rare") for target in KINDS),
        ("rare", "cortex-m7", "softfp"),
        ("rare", "riscv32", "imafc"),
    ],
)
def test_the_example_gives_pythons_answers(name, target, cpu, tmp_path):
    path, inputs = saved(name, tmp_path)
    check(path, target, inputs, cpu=cpu)


@pytest.mark.parametrize("target", KINDS)
def test_static_layers_are_within_one_step(target, tmp_path):
    program, inputs, expected = layers.static_case(19)
    found, _ = run_example(written(tmp_path, program), target, inputs)
    layers.assert_within_one_step(found, expected)


@pytest.mark.parametrize("target", KINDS)
def test_int4_and_grouped_activations_match(target, tmp_path):
    program, calls, _ = layers.grouped_case()
    check(written(tmp_path, program), target, calls[-1])


@pytest.mark.parametrize("target", KINDS)
def test_rounding_and_wide_integers_are_exact(target, tmp_path):
    def edges(x, table, ids):
        wide = torch.arange(5) * (1 << 33) + (1 << 31)
        narrow = layers.quantize(x, 1.0, 3), layers.quantize(x, 1.0, 200, torch.uint8)
        return *narrow, wide // 3, wide % 7, torch.arange(5) * (1 << 31) > ids, table[ids]

    special = [np.nan, -np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**23, -(2.0**24), -1.3e7, -0.0]
    x = torch.tensor([*special, 0.5, 1.5, -2.5, 124.5, 123.5, -131.5, 54.5, -199.5, 1e-40])
    inputs = x, torch.arange(6) << 40, torch.tensor([5, -6, 0, 1, -1])
    path = written(tmp_path, exported(edges, *inputs))
    for found, wanted in zip(*run_example(path, target, inputs), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_an_index_is_checked_in_all_its_bits(tmp_path):
    path = written(tmp_path, exported(nn.Embedding(6, 2), torch.tensor([1])))
    report = build(path, "cortex-m4", tmp_path)
    np.int64((1 << 32) + 1).tofile(tmp_path / "ids")
    with pytest.raises(RuntimeError, match="4294967297"):
        boards.run_on_board(tmp_path, report, ["model_example.c"], "ids")


def test_the_keyword_spotter_keeps_its_budgets(tmp_path):
    path = tmp_path / "spotter.pte"
    x = microcontrollers.export(models.MODELS["keyword_spotter"], "int8", path)
    expected, work = rushlight.load(path)(x), microcontrollers.multiply_adds(path)
    for target, most in (("cortex-m4", 1.5), ("cortex-m55", 0.4)):
        run = boards.measure(path, target, tmp_path, x, expected)
        np.testing.assert_allclose(run.result, expected, atol=0.01 * abs(expected).max())
        assert run.report.code_bytes <= 16_000 and run.report.ram_bytes <= 20_000
        assert 0 < run.stack_bytes <= run.report.stack_bytes
        assert most / 2 < run.instructions / work <= most


def least_ram(path, target):
    with pytest.raises(UnsupportedError) as refusal:
        build(path, target, path.parent / "refused", ram=1)
    assert not (path.parent / "refused").exists()
    return int(re.search(r"needs (\d+) bytes", str(refusal.value))[1])


@pytest.mark.slow
def test_less_ram_costs_only_as_much_speed_as_it_must(tmp_path):
    path = tmp_path / "net.pte"
    x = microcontrollers.export(lambda: microcontrollers.small_mobilenet(48, 2), "int8", path)
    expected, least = rushlight.load(path)(x), least_ram(path, "cortex-m55")
    whole = boards.measure(path, "cortex-m55", tmp_path, x, expected)
    assert least < whole.report.ram_bytes * 0.6
    counts = [whole.instructions]
    for ram in (whole.report.ram_bytes - 1, least):
        run = boards.measure(path, "cortex-m55", tmp_path, x, expected, ram=ram)
        assert run.report.ram_bytes <= ram and run.stack_bytes <= run.report.stack_bytes
        np.testing.assert_array_equal(run.result, whole.result)
        counts.append(run.instructions)
    assert counts[1] < 1.15 * counts[0] < counts[2]


def test_a_refusal_names_the_layer_at_the_peak(tmp_path):
    widths = {"first": (8, 64), "widest": (64, 4000), "last": (4000, 2)}
    model = nn.Sequential()
    for name, (inputs, outputs) in widths.items():
        model.add_module(name, nn.Linear(inputs, outputs))
    path = written(tmp_path, exported(model, torch.randn(1, 8)))
    arguments = ["build", str(path), "--target", "cortex-m4", "-o", str(tmp_path), "--ram"]
    refusal = CliRunner().invoke(commands, [*arguments, "8KiB"]).exception
    assert re.search(r"may have 8192.* peak at .* in widest", str(refusal))
    assert "is not a size" in CliRunner().invoke(commands, [*arguments, "much"]).output
    assert "stack" in CliRunner().invoke(commands, [*arguments, "20kB"]).output


class Branches(nn.Module):
    def __init__(self, channels, joined):
        super().__init__()
        self.joined = joined
        self.near, self.far = (nn.Conv2d(channels, channels, n, padding=n // 2) for n in (1, 3))

    def forward(self, x):
        if self.joined:
            near = self.near(x)
            return torch.cat([near, self.far(self.near(near))], 1)
        return x + self.far(self.near(x).relu())


def random_network(seed):
    draw, channels = random.Random(seed), 12
    torch.manual_seed(seed)
    steps = [nn.Conv2d(1, channels, 3, padding=draw.randrange(2))]
    for _ in range(4):
        size, stride = draw.choice([1, 2, 3, 3, 5]), draw.choice([1, 1, 1, 2])
        padding, filters = draw.randrange(size // 2 + 1), draw.choice([5, 8, 19])
        layer, channels = draw.choice(
            [
                (nn.Conv2d(channels, filters, size, stride, size // 2), filters),
                (nn.Conv2d(channels, channels, size, stride, size // 2, groups=channels), channels),
                (nn.Conv2d(channels, filters, 3, padding=2, dilation=2), filters),
                (nn.MaxPool2d(min(size, 3), stride, min(padding, 1)), channels),
                (nn.AvgPool2d(3, stride, 1), channels),
                (nn.Upsample(scale_factor=(1, 2)), channels),
                (Branches(channels, joined=False), channels),
                (Branches(channels, joined=True), 2 * channels),
            ]
        )
        steps += [layer, draw.choice([nn.ReLU(), nn.Identity()])]
    x = torch.randn(draw.choice([1, 1, 1, 2]), 1, draw.randrange(24, 40), draw.randrange(16, 22))
    return nn.Sequential(*steps, nn.Conv2d(channels, 2, 3, 2, 1)).eval(), x


@pytest.mark.parametrize("seed", slow_except(range(60), range(2)))
def test_overlaps_and_row_tiles_keep_the_answers(seed, tmp_path):
    (model, x), target = random_network(seed), KINDS[seed % 2]
    scheme = {"quantize": "int8", "calibration": [(x,)]} if seed % 4 > 1 else {}
    path = written(tmp_path, exported(model, x, **scheme))
    (whole,), (expected,) = run_example(path, target, [x])
    np.testing.assert_allclose(
        whole, expected, atol=(0.02 if scheme else 1e-5) * abs(expected).max()
    )
    (banded,), _ = run_example(path, target, [x], ram=least_ram(path, target))
    np.testing.assert_allclose(banded, whole, atol=1e-5 * abs(expected).max())
