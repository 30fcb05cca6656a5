"""Quantized delegates, written by either exporter, agree on both runtimes."""

import copy

import executorch.kernels.quantized  # noqa: F401 (registers stock's portable kernels)
import pytest
import torch
from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as stock
from exir.support import Lambda, Stock
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_
from torchao.quantization.granularity import PerGroup
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from xnnpack.cases import After
from xnnpack.support import Cases, calls_of, lowered_by_stock, payloads_of

import rushlight
from rushlight.backends.xnnpack import ConfigPrecisionType, XnnpackPartitioner
from rushlight.exir import to_edge, to_edge_transform_and_lower
from rushlight.formats.xnnpack import nodes
from rushlight.quantization import Int4Quantizer


def stock_quantizer(**options):
    config = stock.get_symmetric_quantization_config(**{"is_per_channel": True} | options)
    return stock.XNNPACKQuantizer().set_global(config)


def converted(model, inputs, quantizer):
    observed = prepare_pt2e(torch.export.export(model, inputs).module(), quantizer)
    observed(*inputs)
    return convert_pt2e(observed)


def typed_nodes(program):
    """Each delegated node's kind, with the types of its operands."""
    return [
        (
            type(node.operation).__name__,
            *(
                payload.values[number].tensor.datatype.name
                for number in nodes.inputs_of(node.operation)[:2]
            ),
        )
        for payload in payloads_of(program)
        for node in payload.graph.nodes
    ]


def layers_of(program):
    kinds = ("FullyConnected", "Conv2d", "DepthwiseConv2d", "ConvTranspose2d")
    return [each for each in typed_nodes(program) if each[0] in kinds]


def outside(program):
    names = {call for call in calls_of(program) if isinstance(call, str)}
    return {name for name in names if not name.startswith("executorch_prim")}


def assert_close(names, actual, expected, share):
    """Within a share of each result's range, taken to include 0."""
    wrong = {}
    for name, left, right in zip(names, actual, expected, strict=True):
        error = (left - right).abs().max() / (right.max().clamp(min=0) - right.min().clamp(max=0))
        if left.shape != right.shape or not error <= share:
            wrong[name] = float(error)
    assert not wrong


STEP = 1.1 / 255  # A result may not quite fill the range that it was given.


def assert_runs(program, model, *calls, agreement=STEP, noise=0.04):
    theirs, ours = Stock(program), rushlight.load(program)
    for inputs in calls:
        with torch.no_grad():
            assert_close(model.cases, theirs(*inputs), model(*inputs), noise)
        assert_close(model.cases, ours(*inputs), theirs(*inputs), agreement)
    return ours.methods["forward"]


def integer_matmuls(method):
    return sum(kernel.startswith(("int8_matmul", "int4_matmul")) for kernel in method.kernels)


def after_convolution(function):
    return nn.Sequential(After(nn.Conv2d(8, 8, 1), function), nn.Conv2d(8, 4, 1))


def single_layers():
    return {
        "convolution": nn.Conv2d(8, 5, 3, 2, 1),
        "no bias": nn.Conv2d(8, 16, (1, 3), dilation=2, bias=False),
        "grouped": nn.Conv2d(8, 6, 3, groups=2),
        "depthwise": nn.Conv2d(8, 8, 3, padding=1, groups=8),
        "multiplier": nn.Conv2d(8, 16, 3, groups=8),
        "clamped": nn.Sequential(nn.Conv2d(8, 4, 1), nn.ReLU()),
        "transposed": nn.ConvTranspose2d(8, 3, 3, 2),
        "linear": nn.Linear(10, 7),
        "line": nn.Sequential(nn.Flatten(2), nn.Conv1d(8, 4, 3), nn.ReLU()),
    }


def pictures(batch=2, height=9):
    return (torch.rand(batch, 8, height, 10) * 3 - 1,)


@pytest.mark.parametrize("per_channel", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_reading_static_layers(per_channel):
    def forward(self, x, y, z):
        return [self.convolution(x).relu(), self.depthwise(y), self.linear(z)]

    layers = single_layers()
    model = Lambda(forward, **{n: layers[n] for n in ("convolution", "depthwise", "linear")})
    model.cases, inputs = (
        ["convolution", "depthwise", "linear"],
        tuple(pictures()[0] for _ in "xyz"),
    )
    quantized = converted(model.eval(), inputs, stock_quantizer(is_per_channel=per_channel))
    program = lowered_by_stock(quantized, inputs).buffer
    weights = "qcint8" if per_channel else "qint8"
    assert [each[1:] for each in layers_of(program)] == [("qint8", weights)] * 3
    assert integer_matmuls(assert_runs(program, model, inputs)) == 2


def rows_model():
    cases = {"wide": nn.Linear(64, 40), "no bias": nn.Linear(64, 3, bias=False)}
    return Cases(cases), (torch.randn(2, 5, 64),)


def with_four_bits(model, granularity):
    config = Int8DynamicActivationIntxWeightConfig(torch.int4, granularity)
    quantize_(quantized := copy.deepcopy(model), config)
    return quantized


FOUR_BITS = {"is_dynamic": True, "weight_qmin": -8, "weight_qmax": 7}
DYNAMIC = {
    "qcint8": lambda model, x: converted(model, x, stock_quantizer(is_dynamic=True)),
    "qcint4": lambda model, x: converted(model, x, stock_quantizer(**FOUR_BITS)),
    "qbint4": lambda model, x: with_four_bits(model, PerGroup(32)),
}


@pytest.mark.parametrize(
    "weights", ["qcint8", pytest.param("qcint4", marks=pytest.mark.slow), "qbint4"]
)
def test_dynamic_layers_of_other_quantizers_cross_both_ways(weights):
    model, inputs = rows_model()
    quantized = DYNAMIC[weights](model, inputs)
    traced = torch.export.export(quantized, inputs)
    ours = to_edge_transform_and_lower(traced, partitioner=[XnnpackPartitioner()]).to_executorch()
    programs = lowered_by_stock(quantized, inputs).buffer, ours.buffer
    for program in programs:
        assert layers_of(program) == [("FullyConnected", "qdint8", weights)] * 2
        assert not outside(program)
        method = assert_runs(program, model, inputs, agreement=1e-3, noise=0.1)
        assert integer_matmuls(method) == 2
    assert_close(model.cases, *(Stock(each)(*inputs) for each in programs), 1e-6)


@pytest.mark.slow
def test_rows_of_four_bits_are_padded_to_whole_bytes():
    model, inputs = Cases({"odd": nn.Linear(91, 6)}), (torch.randn(4, 91),)
    quantized = converted(model, inputs, stock_quantizer(**FOUR_BITS))
    program = lowered_by_stock(quantized, inputs).buffer
    assert layers_of(program) == [("FullyConnected", "qdint8", "qcint4")]
    assert_close(model.cases, rushlight.load(program)(*inputs), quantized(*inputs), 0.01)
    ours = written(model, inputs, stock_quantizer(**FOUR_BITS))
    assert_close(model.cases, Stock(ours)(*inputs), quantized(*inputs), 0.01)


def test_writing_a_dynamic_convolution():
    model, inputs = Cases({"convolution": nn.Conv2d(8, 4, 3, padding=1)}), pictures()
    program = written(model, inputs, stock_quantizer(is_dynamic=True))
    assert layers_of(program) == [("Conv2d", "qdint8", "qcint8")]
    assert_runs(program, model, inputs, agreement=1e-3)


def written(model, inputs, quantize, dynamic=None, backend="xnnpack"):
    options = {"quantize": quantize, "calibration": [inputs], "backend": backend}
    return rushlight.export(model, inputs, None, dynamic and (dynamic,), **options).buffer


@pytest.mark.parametrize("quantize", ["int8", pytest.param("by tensor", marks=pytest.mark.slow)])
def test_writing_static_layers(quantize):
    cases = single_layers() | {"faint": nn.Conv2d(8, 4, 1)}
    cases["faint"].weight.data[1] *= 1e-9  # Its bias would overflow an int32.
    model, inputs = Cases(cases), pictures()
    if quantize != "int8":
        quantize = stock_quantizer(is_per_channel=False)
    program = written(model, inputs, quantize)
    assert [each[1:] for each in layers_of(program)] == [("qint8", "qcint8")] * len(cases)
    assert not outside(program)
    assert integer_matmuls(assert_runs(program, model, inputs)) >= 7


def test_tensors_stay_integers_between_layers():
    cases = {
        "sum": after_convolution(lambda h, x: (h + h.relu()).relu()),
        "maximum": after_convolution(lambda h, x: F.max_pool2d(h, 3, 2, 1)),
        "mean": after_convolution(lambda h, x: F.adaptive_avg_pool2d(h, 1)),
        "joined": after_convolution(lambda h, x: torch.cat([h, h[:, :, 2:5]], 2)),
        "limits": after_convolution(lambda h, x: F.max_pool2d(h, 2).clamp(-0.2, 0.4)),
        "flat": nn.Sequential(nn.Conv2d(8, 2, 3), nn.ReLU6(), nn.Flatten(), nn.Linear(112, 9)),
    }
    model, inputs = Cases(cases), pictures()
    program = written(model, inputs, "int8")
    kinds = typed_nodes(program)
    assert {"Add", "MaxPooling2d", "GlobalAvgPooling2d", "Concatenate2", "Clamp"} <= {
        kind for kind, first, *_ in kinds if first == "qint8"
    }
    assert {kind for kind, first, *_ in kinds if first == "fp32"} == {"Convert", "StaticTranspose"}
    assert not outside(program)
    assert_runs(program, model, inputs, agreement=4 * STEP)


def test_floats_and_portable_operators_between_layers():
    cases = {
        "average": after_convolution(lambda h, x: F.avg_pool2d(h, 2)),
        "gate": after_convolution(lambda h, x: h * h.sigmoid()),
        "portable": after_convolution(lambda h, x: h + h.erf()),
    }
    model, inputs = Cases(cases), pictures(3, 12)
    sizes = {0: Dim("n", max=3), 2: Dim("h", min=6, max=12)}
    program = written(model, inputs, "int8", (sizes,))
    assert {each[1:] for each in layers_of(program)} == {("qint8", "qcint8")}
    assert outside(program) == {"aten::erf"}
    assert_runs(program, model, inputs, (inputs[0][:2, :, :8].clone(),), agreement=4 * STEP)


def language_model():
    def forward(self, ids):
        x = self.untied(ids) + self.table(ids)
        mixed = self.first(x).erf()
        return [mixed, self.second(x) * self.first(mixed).erf(), self.head(x)]

    table, head = nn.Embedding(50, 64), nn.Linear(64, 50, bias=False)
    head.weight = table.weight
    model = Lambda(
        forward, table=table, head=head, first=nn.Linear(64, 64), second=nn.Linear(64, 64)
    )
    model.untied = nn.Embedding(50, 64)
    model.cases = ["first", "shared input and weights", "tied"]
    return model.eval(), (torch.randint(50, (2, 6), dtype=torch.int32),)


def test_writing_int4():
    model, inputs = language_model()
    program = written(model, inputs, "int4", ({1: Dim("length", max=8)},))
    assert layers_of(program) == [("FullyConnected", "qdint8", "qbint4")] * 4
    assert {name for name in outside(program) if not name.startswith(("aten", "dim_order"))} == {
        "quantized_decomposed::embedding_4bit"
    }
    method = assert_runs(
        program, model, inputs, (inputs[0][:, :3].clone(),), agreement=0.01, noise=0.15
    )
    assert integer_matmuls(method) == 4


def test_writing_dynamic_int8():
    model, inputs = rows_model()
    program = written(model, inputs, "int8-dynamic")
    assert layers_of(program) == [("FullyConnected", "qdint8", "qcint8")] * 2
    assert not outside(program)
    assert_runs(program, model, inputs, agreement=1e-3)


@pytest.mark.parametrize(
    ("quantizer", "reason"),
    [(Int4Quantizer(), "for_delegate=True"), (Int4Quantizer((), True, 16), "multiple of 32")],
)
def test_int4_that_xnnpack_cannot_run_is_refused(quantizer, reason):
    with pytest.raises(rushlight.Error, match=rf"(?s){reason}.*layers\.0"):
        written(*rows_model(), quantizer)


def test_partitioner_options_and_decomposed_layers():
    model = Cases({"a": nn.Sequential(nn.Linear(10, 7), nn.ReLU(), nn.Linear(7, 3))})
    inputs = pictures()
    edge = to_edge(torch.export.export(converted(model, inputs, stock_quantizer()), inputs))

    def lowered(**options):
        return edge.to_backend(XnnpackPartitioner(**options)).to_executorch().buffer

    program = lowered(per_op_mode=True, config_precisions=ConfigPrecisionType.STATIC_QUANT)
    assert [each[1] for each in layers_of(program)] == ["qint8"] * 2
    assert len(payloads_of(program)) == 4
    assert_runs(program, model, inputs, agreement=2 * STEP)
    assert not payloads_of(lowered(config_precisions=ConfigPrecisionType.DYNAMIC_QUANT))
