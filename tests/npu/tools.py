"""Converting, running and comparing, for the tests of TFLite and the NPUs."""

import numpy as np
import torch
from torch import nn

import rushlight
from rushlight import quantization
from rushlight.backends.tflite import NpuQuantizer, counting, host
from rushlight.backends.tflite.converter import EdgeProgramToIRConverter
from rushlight.backends.tflite.file import operator_names, read_model
from rushlight.backends.tflite.partitioner import NpuPartitioner
from rushlight.exir import capturing, graphs, to_edge_transform_and_lower
from rushlight.exir.backend import (
    BackendDetails,
    DelegationSpec,
    PreprocessResult,
    get_lowered_submodules,
)


class Branches(nn.Module):
    """Functions or layers side by side, each with its own inputs, so that one export tests all."""

    def __init__(self, cases):
        super().__init__()
        self.functions, self.shapes = [c[0] for c in cases], [c[1:] for c in cases]
        self.layers = nn.ModuleList(f for f in self.functions if isinstance(f, nn.Module))
        self.eval()

    def forward(self, *inputs):
        given = iter(inputs)
        pairs = zip(self.functions, self.shapes, strict=True)
        return tuple(function(*(next(given) for _ in shapes)) for function, shapes in pairs)

    def sample(self):
        return tuple(2 * torch.randn(shape) + 0.5 for shapes in self.shapes for shape in shapes)


class PlainBackend(BackendDetails):
    """An NPU with every integer operator, whose payload is the TFLite file."""

    @staticmethod
    def preprocess(edge_program, compile_specs):
        model = EdgeProgramToIRConverter().convert_program(edge_program).model
        return PreprocessResult(model, partition=counting.described(edge_program, "plain", {}))


class PlainPartitioner(NpuPartitioner):
    converter = EdgeProgramToIRConverter()

    def __init__(self, allow_fallback=True):
        super().__init__("plain", DelegationSpec("PlainBackend", []), allow_fallback)

    def rejections(self, model):
        return {}


def quantized(module, samples, quantizer=None):
    methods = capturing.capture(module.eval(), samples[0]).programs
    return quantization.quantize(methods, quantizer or NpuQuantizer(), samples)[0]["forward"]


def lowered(module, samples, partitioner=None):
    partitioner = partitioner or PlainPartitioner()
    program = quantized(module, samples, partitioner.quantizer())
    return to_edge_transform_and_lower(program, partitioner=[partitioner])


def export_int8(module, shape, backend, **options):
    samples = [(torch.randn(shape),) for _ in range(2)]
    return rushlight.export(
        module.eval(), samples[0], quantize="int8", calibration=samples, backend=backend, **options
    )


def delegates(manager):
    return [each for _, each, _ in get_lowered_submodules(manager.exported_program().graph_module)]


def operators(model):
    return operator_names(read_model(model))


def run(conversion, *inputs):
    flags = bytes(each.value for side in conversion.layouts.values() for each in side.values())
    return host.interpreted(
        conversion.buffer if hasattr(conversion, "buffer") else conversion.model, flags
    )(*map(np.asarray, inputs))


def random_integers(program):
    shapes = (node.meta["val"].shape for node in graphs.user_inputs(program))
    return [torch.randint(-128, 128, shape, dtype=torch.int8) for shape in shapes]


def steps_apart(partition):
    """For each result, the most that LiteRT differs from the edge program on random int8 inputs."""
    conversion = EdgeProgramToIRConverter().convert_program(partition)
    inputs = random_integers(partition)
    pairs = list(zip(run(conversion, *inputs), partition.module()(*inputs), strict=True))
    assert all(ours.dtype == np.int8 and ours.shape == theirs.shape for ours, theirs in pairs)
    return [int(np.abs(ours - theirs.int().numpy()).max()) for ours, theirs in pairs]
