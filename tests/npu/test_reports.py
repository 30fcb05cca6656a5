"""The delegation report, fallbacks and refusals, from Python and from the command line."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from cli.conftest import shell as shell
from npu import tools
from torch import nn

import rushlight
from rushlight.backends import tflite
from rushlight.backends.tflite import host
from rushlight.errors import ExportError, UnsupportedError
from rushlight.formats.delegation import Delegation, Fallback, Partition

pytestmark = pytest.mark.filterwarnings("ignore:(CPU|NXP's converter)")
NPUS = ["neutron", "ethos-u55-128"]

SOURCE = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 3), nn.MaxPool2d(2, 1, dilation=2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 2, 6, 6),)

def plain():
    torch.manual_seed(0)
    return nn.Conv2d(2, 4, 3).eval(), (torch.randn(1, 2, 6, 6),)
"""
INT8 = "--quantize", "int8", "--calibration", "data.npz"


@pytest.fixture
def picture(shell, tmp_path):
    (tmp_path / "model.py").write_text(SOURCE)
    samples = np.random.default_rng(0).normal(size=(4, 2, 6, 6)).astype(np.float32)
    np.savez("data.npz", input=samples)
    return samples[:1]


def test_export_and_inspect_show_the_report(shell, picture):
    exported = shell("export", "model.py:build", "-o", "m.pte", *INT8, "--backend", NPUS[1])
    for text in (exported, " ".join(shell("inspect", "m.pte").split())):
        assert "NPU: 3 of 4 operators, in 2 partitions, with 100% of the multiply-adds" in text
        assert "CPU: 1 max_pool2d_with_indices in 1: it is dilated" in text
        assert "cycles" in text and "bytes of SRAM" in text
    report = shell.json("inspect", "m.pte")["methods"][0]["delegation"]
    assert [each["multiply_adds"] for each in report["partitions"]] == [4 * 4 * 4 * 18, 16 * 3]

    np.save("x.npy", picture)
    program = (
        "import sys; sys.modules.update(torch=None, **{name: None for name in sys.argv[1:]})\n"
        "import numpy, rushlight; numpy.save('y.npy', rushlight.load('m.pte')(numpy.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
    namespace = {}
    exec(SOURCE, namespace)
    expected = namespace["build"]()[0](torch.tensor(picture)).detach()
    np.testing.assert_allclose(np.load("y.npy"), expected, atol=0.05)
    without = subprocess.run([sys.executable, "-c", program, "ai_edge_litert"], capture_output=True)
    assert b'pip install ".[npu]"' in without.stderr.splitlines()[-1]


def test_the_options_for_a_board(shell, picture, tmp_path):
    options = "-o", "m.pte", *INT8, "--backend", NPUS[1], "--no-fallback", "--no-host-graph"
    refusal = shell.refusal("export", "model.py:build", *options)
    assert "max_pool2d_with_indices (it is dilated): in 1" in refusal
    assert not (tmp_path / "m.pte").exists()
    shell("export", "model.py:plain", *options)
    assert b"TFL3" not in (tmp_path / "m.pte").read_bytes()


def test_export_to_tflite(shell, picture, tmp_path):
    results = []
    for options in ((), INT8):
        text = shell("export", "model.py:plain", "-o", "m.tflite", *options)
        assert "The input input is channels-last" in text
        model = (tmp_path / "m.tflite").read_bytes()
        results += host.interpreted(model, b"\1\1")(picture)
    assert tools.operators(model) == ["QUANTIZE", "CONV_2D", "DEQUANTIZE"]
    np.testing.assert_allclose(*results, atol=0.05)
    options = "-o", "m.tflite", "--backend", "neutron"
    assert "only the options" in shell.refusal("export", "model.py:plain", *options, status=2)


@pytest.mark.parametrize("backend", NPUS)
def test_a_float_model_is_refused(backend):
    with pytest.raises(UnsupportedError, match=r'are float.*quantize="int8"'):
        rushlight.export(nn.Linear(3, 2), (torch.randn(2, 3),), backend=backend)


def test_a_dynamic_shape_is_refused():
    arguments = nn.Linear(3, 2), (torch.randn(2, 3),), None, ({0: torch.export.Dim("n", max=9)},)
    message = "axis 0 of the input input is dynamic. Export without dynamic_shapes"
    for backend in NPUS:
        with pytest.raises(UnsupportedError, match=message):
            rushlight.export(*arguments, quantize="int8", backend=backend)
    with pytest.raises(UnsupportedError, match=message):
        tflite.export(*arguments)


def test_an_unknown_target_is_refused(shell):
    with pytest.raises(UnsupportedError, match=r"ethos-u55-128.*not 'ethos-u99'"):
        tools.export_int8(nn.Linear(3, 2), (1, 3), "ethos-u99")
    refusal = shell.refusal("export", "m.py:f", "-o", "m.pte", "--backend", "ethos-u99", status=2)
    assert "'ethos-u99'" in refusal and "ethos-u55-128" in refusal
    with pytest.raises(ExportError, match="need the name of an NPU"):
        tools.export_int8(nn.Linear(3, 2), (1, 3), "xnnpack", allow_fallback=False)


class Mixed(nn.Module):
    """One value goes to the NPU, to the CPU and out of the model."""

    def __init__(self):
        super().__init__()
        self.first, self.kept, self.last = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 4)
        self.register_buffer("total", torch.zeros(1, 4))

    def forward(self, x):
        shared = self.first(x)
        y = self.last(nn.functional.silu(shared + self.kept(shared).sin()))
        self.total.add_(y)
        return shared, self.total * 1.0


def test_the_report_accounts_for_every_operator_and_the_answers_hold():
    module, x = Mixed(), torch.randn(1, 4)
    samples = [x, x, *torch.randn(6, 1, 4)]
    with pytest.warns(UserWarning, match="CPU: 1 sin in forward: TFLite has no such operator"):
        program = rushlight.export(
            module, (x,), quantize="int8", calibration=samples, keep_float=["kept"], backend=NPUS[0]
        )
    report = program.delegation["forward"]
    left = {(each.operator, each.module, each.multiply_adds) for each in report.fallbacks}
    assert left == {("addmm", "kept", 64), ("sin", "", 0)}
    assert "not quantized" in report.fallbacks[0].reason
    assert report.share == 0.5
    model = rushlight.load(program.buffer)
    for _ in range(2):
        torch.testing.assert_close(model(x), module(x), atol=0.05, rtol=0)


def test_a_share_short_of_all_is_never_shown_as_100_percent():
    report = Delegation([Partition("npu", {"add": 1}, 10**6, {})], [Fallback("mm", "a", "why", 1)])
    assert "99.9% of" in str(report)


@pytest.mark.parametrize("fill", [-float("inf"), -1e4])
def test_a_mask_and_its_softmax_stay_in_float(fill):
    class Masked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.scores = torch.nn.Linear(6, 6)

        def forward(self, x, mask):
            return (self.scores(x) + mask.unsqueeze(0)).softmax(-1)

    module, inputs = Masked(), (torch.randn(6, 6), torch.full((6, 6), fill).triu(1))
    with pytest.warns(UserWarning, match="softmax"):
        program = rushlight.export(
            module, inputs, quantize="int8", calibration=[inputs], backend="ethos-u55-128"
        )
    actual = rushlight.load(program.buffer)(*inputs)
    torch.testing.assert_close(actual, module(*inputs), rtol=0, atol=0.02)
