"""Ranges that are tiny, huge, shared, empty or infinite."""

import random

import executorch.kernels.quantized  # noqa: F401
import pytest
import torch
from exir.support import Lambda, Stock
from oracle import check
from quantization.support import decibels, operators
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import rushlight
from rushlight.backends import tflite

ops = torch.ops.quantized_decomposed


def scaled(layer, factor):
    for parameter in layer.parameters():
        parameter.data *= factor
    return layer


def results_in_int8(model, x, backend=None):
    """The program, and its results from each runtime that takes it."""
    options = {"quantize": "int8", "calibration": [x]}
    if backend == "tflite":
        program = tflite.export(model.eval(), (x,), **options)
        return program, [run_tflite(program, x)]
    program = rushlight.export(model.eval(), (x,), backend=backend, **options)
    return program, [rushlight.load(program.buffer)(x), Stock(program)(x)]


def run_tflite(program, x):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=program.buffer)
    interpreter.allocate_tensors()
    (layout,) = program.layouts["inputs"].values()
    given = x.permute(0, 2, 3, 1) if layout.value else x
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], given.numpy())
    interpreter.invoke()
    results = [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
    pairs = zip(map(torch.tensor, results), program.layouts["outputs"].values(), strict=True)
    return [y.permute(0, 3, 1, 2) if layout.value else y for y, layout in pairs]


def assert_each_above(runs, expected, names, least=30):
    for results in runs:
        ratios = dict(zip(names, map(decibels, results, expected, strict=True), strict=True))
        assert not {name: ratio for name, ratio in ratios.items() if not ratio > least}


# The sizes of the input, the weights and the bias.
MAGNITUDES = [(1e-9, 1, 0), (1e-9, 1, 1), (1e-9, 1, 1e-9), (1e-25, 1, 0), (1, 1e-20, 0)]
MAGNITUDES += [(1e-12, 1e-14, 1e-26), (1e-20, 1e-15, 1), (1e25, 1, 1), (1e-15, 1e20, 0)]
MAGNITUDES += [(7e37, 0.1, 0)]


def layers_of_every_magnitude(make):
    layers = nn.ModuleList(make(bool(bias)) for _, _, bias in MAGNITUDES)
    for layer, (_, weight, bias) in zip(layers, MAGNITUDES, strict=True):
        layer.weight.data *= weight
        if bias:
            layer.bias.data *= bias

    def forward(m, x):
        return [layer(x * size) for layer, (size, *_) in zip(m.layers, MAGNITUDES, strict=True)]

    return Lambda(forward, layers=layers)


@pytest.mark.parametrize("backend", [None, "xnnpack", "tflite"])
@pytest.mark.parametrize("kind", ["linear", "convolution"])
def test_static_int8_suits_any_magnitude(kind, backend):
    if kind == "linear":
        model = layers_of_every_magnitude(lambda bias: nn.Linear(64, 8, bias))
    else:
        model = layers_of_every_magnitude(lambda bias: nn.Conv2d(4, 8, 3, 1, 1, bias=bias))
    x = torch.randn(1, 4, 4, 64)
    program, runs = results_in_int8(model, x, backend)
    assert set(program.quantization.quantized.values()) == {"int8"}
    assert_each_above(runs, model(x), MAGNITUDES)


@pytest.mark.parametrize("backend", [None, "xnnpack"])
@pytest.mark.parametrize(("scheme", "least"), [("int8-dynamic", 30), ("int4", 18)])
def test_dynamic_schemes_suit_any_magnitude(scheme, least, backend):
    model, x = layers_of_every_magnitude(lambda bias: nn.Linear(64, 8, bias)), torch.randn(16, 64)
    x[0] = 0
    program = rushlight.export(model, (x,), quantize=scheme, calibration=[x], backend=backend)
    assert_each_above([rushlight.load(program.buffer)(x)], model(x), MAGNITUDES, least)


def joined(*parts):
    return torch.cat(parts, 1)


# Each gives the inputs of a layer that reads 8 channels and of one that reads 4.
SHARING = {
    "a part": lambda a, b: (joined(a, b), b),
    "a pooled part": lambda a, b: (joined(a, b), F.max_pool2d(b, 2)),
    "a part before its view": lambda a, b: (joined(a, b.transpose(2, 3)), b),
    "a part of two joins": lambda a, b: (joined(a, b), torch.cat([b, b.relu()], 2)),
    "a stack": lambda a, b: (torch.stack([a, b], 1).flatten(1, 2), b),
    "a sum": lambda a, b: (joined(a + b, a), b),
    "a padded part": lambda a, b: (F.pad(joined(a, b), (1, 1)), F.pad(b, (1, 1))),
    "a slice of the join": lambda a, b: (both := joined(a, b), both[:, 4:]),
    "a chunk of the join": lambda a, b: (both := joined(a, b), both.chunk(2, 1)[1]),
    "a clamp of the join": lambda a, b: (both := joined(a, b), both.clamp(-2, 2)[:, 4:]),
}


class Shared(nn.Module):
    def __init__(self, case, ratio):
        super().__init__()
        self.case, self.a, self.b = case, scaled(nn.Conv2d(4, 4, 1), ratio), nn.Conv2d(4, 4, 1)
        self.c, self.d = nn.Conv2d(8, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        wide, narrow = self.case(self.a(x), self.b(x))
        return self.c(wide), self.d(narrow)


@pytest.mark.parametrize(
    ("ratio", "backend"), [(300, None), (5, None), (300, "xnnpack"), (300, "tflite")]
)
def test_no_reader_suffers_from_another_tensors_range(ratio, backend):
    cases = nn.ModuleList(Shared(case, ratio) for case in SHARING.values())
    model = Lambda(lambda m, x: [y for case in m.cases for y in case(x)], cases=cases)
    x = torch.randn(1, 4, 8, 8)
    names = [f"{name}: {layer}" for name in SHARING for layer in "cd"]
    assert_each_above(results_in_int8(model, x, backend)[1], model(x), names)


MOVES = [
    *[lambda a, b: torch.cat([a, b])] * 3,
    lambda a, b: torch.stack([a[0], b[0]]),
    lambda a, b: a[:1] + b[-1:],
    lambda a, b: a.relu(),
    lambda a, b: F.max_pool2d(a, 3, 1, 1),
    lambda a, b: a[-1:],
    lambda a, b: a.chunk(2)[0],
    lambda a, b: a.transpose(2, 3),
]


@pytest.mark.parametrize(("seed", "backend"), [(0, None), (1, None), (2, "xnnpack")])
def test_random_graphs_of_unequal_tensors_keep_every_reader_accurate(seed, backend):
    draw = random.Random(seed)
    steps = [(draw.choice(MOVES), draw.randrange(n), draw.randrange(n)) for n in range(4, 16)]

    def rotation(size):
        layer = nn.Conv2d(4, 4, 1, bias=False)
        nn.init.orthogonal_(layer.weight, size)
        return layer

    def forward(m, x):
        values = [layer(x) for layer in m.sources]
        for move, first, second in steps:
            values.append(move(values[first], values[second]))
        return [layer(value) for layer, value in zip(m.readers, values[::2], strict=True)]

    sources, readers = (nn.ModuleList(map(rotation, each)) for each in ([1, 3, 30, 300], [1] * 8))
    model, x = Lambda(forward, sources=sources, readers=readers), torch.randn(1, 4, 8, 8)
    assert_each_above(results_in_int8(model, x, backend)[1], model(x), range(8))


@pytest.mark.parametrize(("ratio", "roundings"), [(1, 4), (300, 5)])
def test_a_part_is_rounded_again_only_if_the_ranges_differ(ratio, roundings):
    program, _ = results_in_int8(Shared(SHARING["a part"], ratio), torch.randn(1, 4, 8, 8))
    assert operators(program)["quantize_per_tensor"] == roundings


@pytest.mark.parametrize("backend", [None, "xnnpack"])
def test_a_small_part_of_a_result_reaches_float_operators_intact(backend):
    def forward(m, x):
        y = m.head(x)
        return m.next(y), y[:, 4:], y.transpose(0, 1).chunk(2)[1].tanh()

    model, x = Lambda(forward, head=nn.Linear(8, 8), next=nn.Linear(8, 8)), torch.randn(16, 8)
    model.head.weight.data[:4] *= 300
    assert_each_above(results_in_int8(model, x, backend)[1], model(x), ["next", "slice", "chunk"])


def test_a_join_does_not_clip_a_few_large_values_for_their_other_reader():
    def forward(m, x):
        few = m.few(x[:1, :4])
        return m.all(joined(few, m.many(x).view(1, -1))), m.other(few)

    layers = {"few": scaled(nn.Linear(4, 4), 300), "many": nn.Linear(8, 512)}
    model = Lambda(forward, all=nn.Linear(4 + 2**18, 1), other=nn.Linear(4, 8), **layers)
    x = torch.randn(512, 8)
    for results in results_in_int8(model, x)[1]:
        assert decibels(results[1], model(x)[1]) > 30


@pytest.mark.parametrize("backend", [None, "xnnpack"])
def test_a_window_of_only_padding_gives_minus_infinity(backend):
    def forward(m, x):
        y = m.first(x)
        empty = F.max_pool2d(y, 2, 1, 1, 3)
        padded = F.max_pool2d(F.pad(y, (2, 2), value=-torch.inf), 2)
        return m.last(y), m.last(empty.clamp(min=-9)), empty, padded, m.positive(empty)

    layers = {name: nn.Conv2d(4, 4, 1) for name in ("first", "last", "positive")}
    layers["positive"].weight.data.abs_()
    model, x = Lambda(forward, **layers), torch.randn(1, 4, 2, 6)[..., :2].contiguous()
    ours, _ = results_in_int8(model, x, backend)[1]  # Stock's float kernel skips such a window.
    assert_infinities_agree([ours], model(x))


def assert_infinities_agree(runs, expected):
    for results in runs:
        for ours, theirs in zip(results, expected, strict=True):
            torch.testing.assert_close(ours, theirs.detach(), rtol=0.03, atol=0.05, equal_nan=True)


def test_a_window_may_hold_only_padding_at_sizes_that_calibration_lacks():
    def forward(m, x):
        pooled = F.max_pool2d(m.first(x), (1, 2), 1, (0, 1), (1, 3))
        return m.last(pooled.transpose(2, 3))

    model = Lambda(forward, first=nn.Conv2d(4, 4, 1), last=nn.Conv2d(4, 4, 1))
    x, shapes = torch.randn(1, 4, 8, 16), (({3: Dim.DYNAMIC(min=2, max=16)},),)
    program = rushlight.export(model, (x,), None, shapes, "int8", [x], "xnnpack")
    assert "window of only padding" in program.quantization.quantized["last"]
    assert operators(program)["max_pool2d_with_indices"] == 1


def test_tflite_pools_padding_in_integers_only_if_no_window_is_empty():
    def forward(m, x):
        y = m.first(x)
        return [F.max_pool2d(F.pad(y, (n, n), value=-torch.inf), 2) for n in (1, 2)]

    model, x = Lambda(forward, first=nn.Conv2d(4, 4, 1)), torch.randn(1, 4, 4, 4)
    program, runs = results_in_int8(model, x, "tflite")
    assert_infinities_agree(runs, model(x))
    graph = tflite.file.read_model(program.buffer).subgraphs[0]
    pools = [each for each in graph.operators if hasattr(each.builtinOptions, "filterWidth")]
    assert len({graph.tensors[each.inputs[0]].type for each in pools}) == 2


def test_the_compiler_keeps_minus_infinity_among_dequantized_values():
    def pools(stored):
        def x():
            return ops.dequantize_per_tensor(stored, 0.5, 3, -128, 127, torch.int8)

        def padded(*margins):
            return F.pad(x(), margins, value=-torch.inf)

        return [
            F.max_pool2d(x(), 2, 1, 1, 3),
            F.max_pool2d(padded(2, 0), 2),
            F.max_pool2d(padded(0, 0, 0, 2), 2, 1),
            padded(1, 0, 1, 0).amax(-1),
            padded(1, 1).neg().amax(-1),
        ]

    check(pools, torch.randint(-128, 128, (1, 3, 2, 2), dtype=torch.int8))


@pytest.mark.parametrize("backend", [None, "xnnpack"])
def test_a_tensor_that_was_always_zero_in_calibration_is_not_rounded(backend):
    def forward(m, x):
        m.hidden.copy_(m.layer(x) + m.recurrence(m.hidden))
        return m.hidden * 1

    layers = {name: nn.Linear(16, 16) for name in ("layer", "recurrence")}
    model, x = Lambda(forward, hidden=torch.zeros(8, 16), **layers), torch.randn(8, 16)
    program = rushlight.export(model, (x,), quantize="int8", calibration=[x], backend=backend)
    assert "as that was always zero in calibration: recurrence" in str(program.quantization)
    loaded = rushlight.load(program.buffer)
    with torch.no_grad():
        assert decibels(loaded(x), model(x)) > 30
        if backend is None:  # A delegate's sum is rounded, to the first call's range.
            assert decibels(loaded(x), model(x)) > 30


def test_nan_that_calibration_meets_inside_the_model_stays_nan():
    model = Lambda(lambda m, x: [m.layer(x.sqrt())], layer=nn.Linear(8, 8))
    x = torch.rand(4, 8)
    x[0, 0] = -1
    program, runs = results_in_int8(model, x)
    assert "held NaN or infinity" in program.quantization.quantized["layer"]
    for (result,) in runs:
        assert result[0].isnan().all() and decibels(result[1:], model(x)[0][1:]) > 30


@pytest.mark.parametrize("fill", [-1e4, -1e9, torch.finfo().min, -torch.inf])
def test_a_mask_does_not_take_the_range_of_the_other_values(fill):
    def forward(m, x):
        masked = m.layer(x) + m.mask
        return [masked.sigmoid(), F.max_pool2d(masked, (1, 8))]

    mask = torch.zeros(8).masked_fill(torch.arange(8) > 2, fill)
    model, x = Lambda(forward, layer=nn.Linear(8, 8), mask=mask), torch.randn(1, 2, 8, 8)
    assert_each_above(results_in_int8(model, x, "tflite")[1], model(x), ["gate", "maximum"])
