"""Whole models: one partition on each NPU, compiled by Vela, and run by TensorFlow Lite Micro."""

import numpy as np
import pytest
import torch
from npu import tools
from torch import nn

import rushlight
from benchmarks import models
from rushlight.backends.tflite import host

pytestmark = pytest.mark.filterwarnings("ignore:NXP's converter")
slow = pytest.mark.slow
NAMES = ["keyword_spotter", "autoencoder", "resnet8", "mobilenet_v2"]


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.body = nn.Sequential(
            *(nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU()),
            *(nn.Conv2d(after, after, 3, 1, 1), nn.BatchNorm2d(after)),
        )
        self.shortcut = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def build(name):
    if name != "resnet8":
        return models.build(name)
    module = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(Block(16, 16), Block(16, 32), Block(32, 64)),
        *(nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 10)),
    )
    return module.eval(), (torch.randn(1, 3, 32, 32),)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "ethos-u55-128") for name in NAMES),
        *(
            pytest.param(name, backend, marks=slow)
            for name in NAMES
            for backend in ("neutron", "ethos-u85-256")
        ),
    ],
)
def test_a_model_is_one_partition_that_tflite_micro_runs(name, backend):
    module, inputs = build(name)
    # Vela's raw output, which the backend asks for, fails if any operator is left for the CPU.
    program = rushlight.export(
        module, inputs, quantize="int8", calibration=[inputs], backend=backend, allow_fallback=False
    )
    (delegate,) = tools.delegates(program)
    assert program.delegation["forward"].share == 1

    ours, theirs = rushlight.load(program.buffer)(*inputs), module(*inputs).detach()
    assert torch.cosine_similarity(ours, theirs).item() > (0.8 if name == "mobilenet_v2" else 0.99)

    micro = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    model = host.by_key(delegate.compile_specs).get(host.GRAPH) or delegate.processed_bytes[16:]
    assert tools.operators(model).count("TRANSPOSE") <= (backend != "neutron")
    interpreter = micro.Interpreter.from_bytes(model, arena_size=8 << 20)
    shape = interpreter.get_input_details(0)["shape"]
    x = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    interpreter.set_input(x, 0)
    interpreter.invoke()
    (expected,) = host.interpreted(model)(x)
    assert np.ptp(expected.astype(int)) > 20
    assert np.abs(interpreter.get_output(0).astype(int) - expected).max() <= 1
