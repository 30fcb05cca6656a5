"""Payloads made by hand: forms that today's exporter never writes, and damaged ones."""

import dataclasses
import math
import random
from contextlib import suppress

import pytest
import torch
from exir.support import Lambda, Stock
from oracle import assert_matches
from torch.nn import functional as F

import rushlight
from rushlight.compiler import check_program
from rushlight.errors import FormatError, UnsupportedError
from rushlight.exir import to_edge
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile, write_program
from rushlight.formats.tables.writer import write_root
from rushlight.formats.xnnpack import BACKEND_ID, graph, nodes
from rushlight.formats.xnnpack.payload import write_payload


def value(number, tensor, constant=0, flags=0, datatype=graph.Datatype.fp32):
    position = number if flags else nodes.NO_VALUE
    sizes = list(tensor.shape)
    content = graph.TensorValue(datatype, len(sizes), sizes, constant, position, flags, number)
    return graph.Value(content)


def graph_of(operation, inputs, outputs, constants=()):
    """Values are numbered: inputs, outputs, then constants. Also gives the constants' bytes."""
    result, area = graph.Graph(nodes=[graph.Node(operation)]), b""
    for tensors, flags in ((inputs, graph.EXTERNAL_INPUT), (outputs, graph.EXTERNAL_OUTPUT)):
        for tensor in tensors:
            result.values.append(value(len(result.values), tensor, flags=flags))
    result.num_externs = len(result.values)
    for tensor in constants:
        data = tensor.numpy().tobytes()
        result.values.append(value(len(result.values), tensor, len(result.constant_data)))
        result.constant_data.append(graph.ConstantData(len(area), len(data)))
        area += data + bytes(-len(data) % 16)
    return result, area


class Shell:
    """A program that is one delegate call, from tensors like `inputs` to ones like `outputs`."""

    def __init__(self, inputs, outputs):
        blanks = Lambda(lambda *given: [torch.zeros_like(each) for each in outputs])
        emitted = to_edge(torch.export.export(blanks, tuple(inputs))).to_executorch()
        self.program = emitted.executorch_program
        plan = self.program.execution_plan[0]
        # Results of one call must not share memory.
        for position, number in enumerate(plan.inputs + plan.outputs):
            where = plan.values[number].val.allocation_info
            where.memory_offset_low = position << 16
        plan.non_const_buffer_sizes[1] = 1 << 20
        reference = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
        plan.delegates = [schema.BackendDelegate(BACKEND_ID, reference, [])]
        call = schema.DelegateCall(0, plan.inputs + plan.outputs)
        plan.chains[0].instructions, plan.operators = [schema.Instruction(call)], []

    def around(self, payload, **options):
        self.program.backend_delegate_data = [schema.BackendDelegateInlineData(bytes(payload))]
        return bytes(write_program(self.program, **options))


@pytest.fixture(scope="module")
def layer():
    x, weight, bias = torch.randn(2, 5), torch.randn(3, 5), torch.randn(3)
    y = F.linear(x, weight, bias)

    def fresh():
        return graph_of(nodes.FullyConnected(0, 2, 3, 1), [x], [y], [weight, bias])

    return Shell([x], [y]), fresh, x, y


@pytest.mark.parametrize("in_segment", [True, False])
@pytest.mark.parametrize("form", ["constant area", b"XN00", b"XN01"])
def test_constants_within_the_payload(layer, form, in_segment):
    shell, fresh, x, y = layer
    content, area = fresh()
    if form == "constant area":
        payload = write_payload(content, area)
    else:
        parts = [area[each.offset :][: each.size] for each in content.constant_data]
        content.constant_buffer, content.constant_data = list(map(schema.Buffer, parts)), []
        payload = write_root(content, form)
    program = shell.around(payload, extract_delegate_segments=in_segment)
    assert_matches(rushlight.load(program)(x), y)
    assert_matches(Stock(program)(x), y)


def run_one(operation, inputs, outputs, constants=()):
    payload = write_payload(*graph_of(operation, inputs, outputs, constants))
    return Shell(inputs, outputs).around(payload)


def test_uneven_padding_agrees_with_xnnpack():
    x, sides, window = torch.randn(1, 6, 7, 4), (1, 2, 0, 1), (3, 3, 2, 2, 1, 1)
    layer = (*sides, *window, 2, 3, 2, 0, 0, 0, 2, nodes.NO_VALUE, 1)
    for operation, shape in [
        (nodes.AvgPooling2d(*sides, *window, 0, 1), (1, 3, 4, 4)),
        (nodes.MaxPooling2d(*sides, *window, 0, 1), (1, 3, 4, 4)),
        (nodes.Conv2d(*layer), (1, 3, 4, 6)),
        (nodes.ConvTranspose2d(*layer), (1, 12, 12, 6)),
        (nodes.GlobalAvgPooling2d(0, 1), (1, 4)),
    ]:
        program = run_one(operation, [x], [torch.empty(shape)], [torch.randn(6, 3, 3, 2)])
        assert_matches(rushlight.load(program)(x), Stock(program)(x))


@pytest.mark.parametrize("dim", [1, 2])
def test_positions_of_maxima(dim):
    x = torch.randn(2, 5, 4, 3)
    expected, window = list(x.max(dim, keepdim=True)), (5, 1) if dim == 1 else (1, 4)
    program = run_one(nodes.ArgMaxPooling2d(0, 0, 0, 0, *window, 0, 1, 2), [x], expected)
    assert_matches(rushlight.load(program)(x), expected)


@pytest.mark.parametrize("heads", [(2,), ()])
def test_attention_of_old_releases(heads):
    inputs = [torch.randn(1, 2, 3, 8), *torch.randn(2, 1, *heads, 5, 8), torch.randn(3, 5)]
    expected = F.scaled_dot_product_attention(*inputs)
    operation = nodes.ScaledDotProductAttention(0, 1, 2, 5, 3, 4)
    program = run_one(operation, inputs, [expected], [torch.full((8,), 1 / math.sqrt(8))])
    assert_matches(rushlight.load(program)(*inputs), expected)


def test_conversion_between_floats():
    x = torch.randn(7)
    content, _ = graph_of(nodes.Convert(0, 1), [x], [x])
    content.values[1].tensor.datatype = graph.Datatype.fp16
    program = Shell([x], [x.half()]).around(write_payload(content))
    assert_matches(rushlight.load(program)(x), x.half())


def quantize_value(content, number, datatype, parameters):
    tensor = content.values[number].tensor
    tensor.datatype = datatype
    content.values[number].content = graph.QuantizedValue(tensor, parameters)


@pytest.mark.parametrize("datatype", ["qcint8", "qcint4", "qbint4"])
def test_scales_listed_within_the_graph(datatype):
    x, steps = torch.randn(2, 64), torch.randint(-8, 8, (3, 64), dtype=torch.int8)
    scales = torch.rand(3, 2 if datatype == "qbint4" else 1) + 0.1
    listed, halves = scales.flatten().tolist(), (steps + 8).byte()
    stored = steps if datatype == "qcint8" else halves[:, ::2] | halves[:, 1::2] << 4
    y = F.linear(x, (steps.view(*scales.shape, -1) * scales[..., None]).flatten(1))
    layer = nodes.FullyConnected(3, 2, nodes.NO_VALUE, 1)
    content, area = graph_of(layer, [x], [y], [stored])
    content.values[2].tensor.dims = [3, 64]
    content.values.append(value(3, x))
    content.nodes.insert(0, graph.Node(nodes.Convert(0, 3)))
    grouped = graph.PerChannelGroup(listed, 0, 32)
    parameters = grouped if datatype == "qbint4" else graph.PerChannel(listed, 0)
    quantize_value(content, 2, graph.Datatype[datatype], parameters)
    quantize_value(content, 3, graph.Datatype.qdint8, graph.PerTokenDynamic(1))
    program = Shell([x], [y]).around(write_payload(content, area))
    for run in (rushlight.load(program), Stock(program)):
        torch.testing.assert_close(run(x)[0], y, rtol=0, atol=0.02 * y.abs().max())


@pytest.mark.parametrize(
    ("datatype", "parameters", "message"),
    [
        ("qcint8", graph.PerChannel([0.5] * 2, 0), "has 2 scales, but needs 3"),
        ("qcint8", graph.PerChannel([0.5] * 3, 2), "no axis 2"),
        ("qcint8", graph.PerChannel([], 0, 9, 3), "a constant"),
        ("qcint8", graph.PerTensor(0.5, 1), "do not suit qcint8"),
        ("qint8", graph.PerTensor(0.0, 1), "the scale 0.0"),
        ("qbint4", graph.PerChannelGroup([], 0, 32, 1, 3), "groups of 32 do not suit rows of 5"),
        ("qpint8", graph.PerTokenDynamic(1), "type qpint8"),
    ],
)
def test_wrong_quantization_is_refused_by_name(layer, datatype, parameters, message):
    shell, fresh, *_ = layer
    content, area = fresh()
    quantize_value(content, 2, graph.Datatype[datatype], parameters)
    with pytest.raises((FormatError, UnsupportedError), match=message):
        rushlight.load(shell.around(write_payload(content, area)))


@pytest.mark.parametrize(
    ("part", "changes", "message"),
    [
        (lambda g: g.nodes[0].operation, {"input_id": 9}, "reads value 9"),
        (lambda g: g.nodes[0].operation, {"input_id": 1}, "nothing has computed"),
        (lambda g: g.nodes[0].operation, {"filter_id": nodes.NO_VALUE}, "nothing has computed"),
        (lambda g: g.nodes[0].operation, {"output_id": 2}, "writes value 2"),
        (lambda g: g.nodes[0].operation, {"flags": 4}, "flags 0x4"),
        (lambda g: g, {"nodes": []}, "nothing computes its result"),
        (lambda g: g.values[0].tensor, {"external_id": 2}, "argument 2, of 2"),
        (lambda g: g.values[0].tensor, {"datatype": graph.Datatype.fp16}, "takes float16"),
        (lambda g: g.values[2].tensor, {"id_out": 3}, "two entries"),
        (lambda g: g.values[2].tensor, {"num_dims": 3}, "rank 3 and 2 sizes"),
        (lambda g: g.values[2].tensor, {"dims": [4, 5]}, "ends at byte 80, of 60"),
        (lambda g: g.values[2].tensor, {"dims": [3, 4]}, "must match, but are 5 and 4"),
        (lambda g: g.values[2].tensor, {"constant_buffer_idx": 7}, "number 7, of 3"),
        (lambda g: g.constant_data[2], {"offset": 2**64 - 1}, "constant 2 ends at"),
        (lambda g: g.constant_data[2], {"named_key": "lost"}, "'lost'"),
    ],
)
def test_damage_is_named(layer, part, changes, message):
    shell, fresh, *_ = layer
    content, area = fresh()
    vars(part(content)).update(changes)
    with pytest.raises(rushlight.Error, match=message):
        rushlight.load(shell.around(write_payload(content, area)))


def test_every_truncation_is_refused(layer):
    shell, fresh, *_ = layer
    payload = write_payload(*fresh())
    for length in range(0, len(payload), 3):
        with pytest.raises(FormatError, match="XNNPACK delegate"):
            check_program(ProgramFile(shell.around(payload[:length]), "cut.pte"))


def test_any_operation_with_any_numbers_runs_or_is_refused():
    choices = random.Random(0)
    x = torch.randn(1, 4, 4, 2)
    shell, constants = Shell([x], [x]), [torch.randn(2, 1, 1, 2), torch.randn(2), torch.ones(())]
    accepted = 0

    def number(field):
        if field.name.endswith("_id"):
            return 1 if field.name.startswith("output") else choices.choice([0, 0, 2, 3, 4])
        if "list" in str(field.type):
            return choices.choices(range(5), k=choices.choice([0, 3, 4, 4]))
        return 0 if field.name == "flags" else choices.choice([0, 1, 1, 1, 2, 2**32 - 1])

    for kind in nodes.Operation.__value__.__args__ * 20:
        operation = kind(*map(number, dataclasses.fields(kind)))
        payload = write_payload(*graph_of(operation, [x], [x], constants))
        with suppress(rushlight.Error):
            check_program(ProgramFile(shell.around(payload), "odd.pte"))
            accepted += 1
    assert 100 < accepted < 800
