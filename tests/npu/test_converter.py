"""Every rule against PyTorch, in float and in int8, and layouts over whole graphs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from npu import cases, tools
from torch import nn

from rushlight.backends import tflite
from rushlight.backends.tflite import EdgeProgramToIRConverter, Layout
from rushlight.backends.tflite.file import read_model
from rushlight.backends.tflite.rules import RULES, WHOLE
from rushlight.errors import UnsupportedError
from rushlight.exir import edge, graphs, to_edge


def seeds(quick, all_of_them):
    slow = (pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, all_of_them))
    return pytest.mark.parametrize("seed", [*range(quick), *slow])


def convert(module, *inputs):
    program = to_edge(torch.export.export(module.eval(), inputs)).exported_program()
    return EdgeProgramToIRConverter().convert_program(program)


@seeds(1, 4)
def test_every_operator_in_float(seed):
    named = cases.single_operators(seed) | cases.float_only()
    module = tools.Branches(list(named.values()))
    inputs = module.sample()
    program = edge.to_edge_program(torch.export.export(module, inputs), WHOLE)
    results = tools.run(EdgeProgramToIRConverter().convert_program(program), *inputs)
    for name, ours, theirs in zip(named, results, module(*inputs), strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), 1e-4, 1e-4, err_msg=name, strict=True)
    # A rule with none of its operators in any case would be untested. `addmm` is a linear layer.
    tested = {RULES[node.target].write for node in program.graph.nodes if node.target in RULES}
    assert {str(each) for each, rule in RULES.items() if rule.write not in tested} == {
        "aten.addmm.default"
    }


@seeds(1, 6)
def test_every_operator_in_int8_is_within_one_step(seed):
    named = cases.single_operators(seed)
    module = tools.Branches(list(named.values()))
    manager = tools.lowered(module, [module.sample()], tools.PlainPartitioner(False))
    (delegate,) = tools.delegates(manager)
    distances = tools.steps_apart(delegate.original_module)
    places = [
        graphs.module_path(n) or n.name for n in graphs.results(delegate.original_module.graph)
    ]
    assert {place: d for place, d in zip(places, distances, strict=True) if d > 1} == {}


def random_graphs(seed):
    members = [cases.RandomGraph(5 * seed + i) for i in range(5)]
    return tools.Branches([(member, member.shape) for member in members])


@seeds(1, 12)
def test_layouts_of_random_graphs_in_float(seed):
    module = random_graphs(seed)
    inputs = module.sample()
    expected = [each for results in module(*inputs) for each in results]
    for ours, theirs in zip(tools.run(convert(module, *inputs), *inputs), expected, strict=True):
        np.testing.assert_allclose(ours, theirs.detach(), 1e-4, 1e-4, strict=True)


@seeds(1, 5)
def test_layouts_of_random_graphs_in_int8(seed):
    module = random_graphs(seed)
    samples = [module.sample() for _ in range(8)]
    (delegate,) = tools.delegates(tools.lowered(module, samples, tools.PlainPartitioner(False)))
    # A step's difference in one layer can grow in the next; a wrong layout gives a hundred.
    distances = tools.steps_apart(delegate.original_module)
    assert np.median(distances) <= 1
    assert max(distances) <= 12


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 3, padding=1)
        self.norm = cases.with_statistics(nn.BatchNorm2d(3))

    def forward(self, x, y):
        x = x + y
        return torch.cat([self.norm(self.conv(x)).relu(), x], 1)


def test_pictures_stay_channels_last_from_end_to_end():
    conversion = convert(Residual(), torch.randn(1, 3, 5, 6), torch.randn(1, 3, 5, 6))
    assert tools.operators(conversion.model) == ["ADD", "CONV_2D", "CONCATENATION"]
    assert conversion.layouts == {
        "inputs": {"x": Layout.CHANNELS_LAST, "y": Layout.CHANNELS_LAST},
        "outputs": {"cat": Layout.CHANNELS_LAST},
    }


def test_an_input_that_is_already_channels_last_needs_no_transpose():
    conv = nn.Conv2d(3, 4, 1)
    module = tools.Branches([(lambda x: conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1), ())])
    module.conv = conv
    conversion = convert(module, torch.randn(1, 5, 6, 3))
    assert tools.operators(conversion.model) == ["CONV_2D"]
    assert {each for side in conversion.layouts.values() for each in side.values()} == {Layout.NONE}


def test_a_chain_of_1d_convolutions_is_transposed_only_at_its_ends():
    module = nn.Sequential(nn.Conv1d(3, 4, 3), nn.ReLU(), nn.MaxPool1d(2), nn.Conv1d(4, 5, 3))
    found = tools.operators(convert(module, torch.randn(1, 3, 20)).model)
    assert found[2:-2] == ["CONV_2D", "MAX_POOL_2D", "CONV_2D"]


def test_a_huge_bias_beside_tiny_weights_does_not_overflow():
    conv = nn.Conv2d(3, 4, 3)
    conv.weight.data[1] *= 1e-9
    conv.weight.data[2] = 0
    conv.bias.data[:] = 1
    (delegate,) = tools.delegates(tools.lowered(conv, [(torch.randn(1, 3, 6, 6),)]))
    assert max(tools.steps_apart(delegate.original_module)) <= 1


def test_a_standalone_file_computes_in_float_what_is_not_quantized():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(64, 5), nn.LogSoftmax(1))
    x = torch.randn(1, 3, 6, 6)
    program = tflite.export(module, (x,), quantize="int8", calibration=[x])
    assert tools.operators(program.buffer) == [
        *("QUANTIZE", "CONV_2D", "RESHAPE", "FULLY_CONNECTED", "DEQUANTIZE", "LOG_SOFTMAX")
    ]
    np.testing.assert_allclose(tools.run(program, x)[0], module(x).detach(), atol=0.03)


def test_weights_are_aligned_in_the_file():
    model = convert(nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7)), torch.randn(1, 3)).model
    start = np.frombuffer(model, np.uint8).ctypes.data
    offsets = [each.data.ctypes.data - start for each in read_model(model).buffers[1:]]
    assert [offset % 16 for offset in offsets] == [0] * 4


def test_one_error_names_every_layer_that_cannot_be_converted():
    module = tools.Branches(
        [
            (nn.MaxPool2d(2, dilation=2), (1, 2, 6, 6)),
            (nn.Conv3d(1, 1, 1), (1, 1, 2, 2, 2)),
            (lambda x: x.sin().relu(), (3,)),
            (lambda x: F.max_pool2d(x, 2, return_indices=True)[1], (1, 1, 4, 4)),
            (lambda x: x.double() + 1, (3,)),
        ]
    )
    with pytest.raises(UnsupportedError) as raised:
        convert(module, *module.sample())
    for part in (
        "(it is dilated): in layers.0",
        "(it has more than two spatial axes): in layers.1",
        "aten.sin.default (TFLite has no such operator)",
        "TFLite gives only its first result",
        "type float64",
    ):
        assert part in str(raised.value)
    assert "relu" not in str(raised.value)
