"""For each of the exporter's patches, a tiny model that goes wrong without it."""

import contextlib
import io
import logging
import math
import random
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from exir.support import Lambda
from torch import nn
from torch.export import Dim
from torch.nn import functional as F
from torch.nn.utils import rnn

from rushlight.errors import ExportError
from rushlight.exir import graphs, patches, tracing
from rushlight.exir.covering.tracer import Attempt, Tracer
from rushlight.exir.examples import Example
from rushlight.exir.modules.eager import EagerModule
from rushlight.exir.modules.state_finder import StateFinder

X, LENGTHS = torch.linspace(-1, 1, 12).view(3, 4), torch.tensor([3, 2, 2, 1])
SIZES = torch.tensor([2, 1])
ENCODER = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 1, batch_first=True), 1).eval()
ROWS = {0: Dim("rows", min=1, max=99)}
FIXED, NEEDS_DATA = "specialized it to be a constant", "depends on the values in a tensor"
NO_DATA = "its data is not allocated"

CASES = {}


def needs(name, or_else="^wrong$"):
    """The case gives whether all is well. `or_else` is in its error, if it raises one instead."""
    return lambda case: CASES.setdefault(name, (case, or_else))


def captured(function, *inputs, varying=False, **members):
    shapes = ((ROWS, *[None] * len(inputs[1:])),) if varying else None
    return tracing.capture(Lambda(function, **members).eval(), inputs or (X,), None, shapes)


def attempt(function):
    """The first trace for any number of rows."""
    finder = StateFinder(EagerModule(Lambda(function).eval()))
    # A trace that fails leaves its input marked as dynamic.
    tracer = Tracer(finder, Example.of_call((X.clone(),), {}), ((ROWS,),))
    return Attempt(tracer, tracer.dims.example_sizes)


def guards(function):
    return " ".join(str(each.condition) for each in attempt(function).captured().guards)


def rows_of_result(program):
    return graphs.value_of(graphs.results(program.graph)[-1]).shape[0]


def greatest(size):
    return size.node.shape_env.bound_sympy(size.node.expr).upper


def some_rows(x):
    return x[x[:, 0] > 0]


def traceable(name, or_else, function, *inputs, **options):
    """A case that only has to be captured."""
    needs(name, or_else)(lambda: captured(function, *inputs, **options))


def first_rows(x, n):
    torch._check((count := n.item()) >= 0)
    torch._check(count + x.shape[0] <= 8)
    return torch.ones(count)


traceable("shortcuts", NEEDS_DATA, lambda x: torch.cdist(some_rows(x), x))
traceable(
    "pack_padded", NEEDS_DATA, lambda x, n: rnn.pack_padded_sequence(x, n.tolist()).data, X, LENGTHS
)
traceable(
    "pad_packed",
    NO_DATA,
    lambda *both: rnn.pad_packed_sequence(rnn.PackedSequence(*both))[0],
    X,
    SIZES,
)
traceable("pack_sequence", NEEDS_DATA, lambda x: rnn.pack_sequence([some_rows(x)]).data)
traceable(
    "packed_layers",
    NEEDS_DATA,
    lambda m, *both: m.gru(rnn.PackedSequence(*both))[1],
    X,
    SIZES,
    gru=nn.GRU(4, 1),
)
traceable("causal_mask", NEEDS_DATA, lambda m, x: m.encoder(x, mask=x[:, :3]), encoder=ENCODER)
traceable("batch_norm", NEEDS_DATA, lambda x: F.batch_norm(some_rows(x), None, None, training=True))
traceable("instance_norm", NEEDS_DATA, lambda x: F.instance_norm(some_rows(x).T[None]))
traceable(
    "functions_of_sizes",
    "not an allowed operator",
    lambda x: x * torch._sym_log2(x.shape[0]),
    X,
    varying=True,
)
traceable("scans", FIXED, lambda m, x: m.layer(x)[0], X, varying=True, layer=nn.RNN(4, 1))
traceable("max_pool1d", FIXED, lambda x: F.max_pool1d(x.T, 1), X, varying=True)
traceable("any_length", FIXED, lambda x: torch.hann_window(x.shape[0]), X, varying=True)
traceable("whole_max_pool", FIXED, lambda x: F.max_pool1d(x.T, x.shape[0]), X, varying=True)
traceable("whole_avg_pool", FIXED, lambda x: F.avg_pool1d(x.T, x.shape[0]), X, varying=True)


@needs("istft")
def _():
    """A result of a given length has that length, however many frames there are."""
    signal = captured(lambda x: torch.istft(x[:, x[0] > 0].cfloat(), 4, 2, window=x[0], length=6))
    return str(rows_of_result(signal)) == "6"


@needs("masked_select")
def _():
    return greatest(rows_of_result(captured(lambda x: x[0].masked_select(x > 0)))) == X.numel()


@needs("true_minima")
def _():
    shapes = (({0: Dim("rows", min=1, max=8)}, None),)
    return (
        greatest(rows_of_result(tracing.capture(Lambda(first_rows), (X, LENGTHS[0]), None, shapes)))
        > 6
    )


@needs("size_memo")
def _():
    twice = []
    captured(lambda x: twice.extend((x.shape[0] + 1).node for _ in "12") or x, X, varying=True)
    return twice[0] is twice[1]


@needs("other_threads")
def _():
    def look_up(m, x):
        with ThreadPoolExecutor(1) as pool:
            kinds.append(pool.submit(lambda: type(module.first)).result())
        return x + 1

    # With a layer that has two names, PyTorch's tracer follows every module that is looked up.
    kinds, module = [], Lambda(look_up, first=(layer := nn.Tanh()), second=layer)
    tracing.capture(module, (X,))
    return kinds == [nn.Tanh]


def output_of_a_branch_on_data():
    with contextlib.redirect_stderr(io.StringIO()) as output, pytest.raises(ExportError):
        captured(lambda x: x if x.sum() > 0 else -x)
    return output.getvalue()


def logged(name):
    return mock.patch.object(logging.getLogger(name), "callHandlers")


needs("printed_graph")(lambda: "def forward" not in output_of_a_branch_on_data())


@needs("advice")
def _():
    with logged("torch.fx.experimental.symbolic_shapes") as log:
        output_of_a_branch_on_data()
    return not log.called


@needs("copies")
def _():
    program = captured(lambda m, x: (m.kept.copy_(x[0] + 1), -x)[1], kept=torch.zeros(3, 4))
    new_state = graphs.results(tracing.functionalise(program).graph)[0]
    return graphs.value_of(new_state).shape == (3, 4)


@needs("input_checks")
def _():
    unlift = torch.export._unlift
    convert = unlift._convert_guards_code_to_fn
    with mock.patch.object(unlift, convert.__name__, wraps=convert) as made:
        tracing.functionalise(captured(torch.neg))
    return made.call_count == 0


@needs("operator_list")
def _():
    with mock.patch("torch._export.utils._materialize_cpp_cia_ops") as listed:
        tracing.decompose(captured(torch.neg), ())
    return listed.call_count <= 1


@needs("refusal_log")
def _():
    """Finding whether an axis can vary tries sizes that the model may refuse."""
    tracer = attempt(lambda x: x @ torch.ones(5, 1) if torch.compiler.is_exporting() else x)._tracer
    with logged("torch._subclasses.fake_tensor") as log:
        assert not tracer._takes(tracer.dims.example_sizes)
    return not log.called


@needs("fused_attention")
def _():
    """Outside a branch, the `CheckingBounds` mode already turns the fused path off."""

    def encoded(x):
        return ENCODER(x, src_key_padding_mask=torch.tensor([[False, False, True]]))

    module = Lambda(lambda x: torch.cond(x.any(), encoded, encoded, (x,)))
    return EagerModule(module).call_with((X[None],), {})[0, 2].any()


@needs("solving_guards")
def _():
    with mock.patch("torch.fx.experimental.symbolic_shapes.DimConstraints.solve") as solve:
        attempt(torch.neg).captured()
    return not solve.called


@needs("requirements")
def _():
    def checked(x):
        count = some_rows(x).shape[0]
        torch._check(count <= 7)
        torch._check(count == x.shape[0])
        return -x

    return "<= 7" in guards(checked)


@needs("size_methods")
def _():
    program = attempt(lambda x: x * divmod(x.shape[0], 2)[0]).program
    return isinstance(rows_of_result(program), torch.SymInt)


needs("builtins")(lambda: "Eq" not in guards(lambda x: x * math.sqrt(x.shape[0])))
needs("declared_ranges")(lambda: greatest(rows_of_result(attempt(torch.neg).program)) == 99)
needs("guards")(lambda: "> 2" in guards(lambda x: x + 1 if x.shape[0] > 2 else x))
needs("comparisons")(lambda: "> 0" in guards(lambda x: x + 1 if x.shape[0] > 0 else x))
needs("choices")(lambda: ">= 1" in guards(lambda x: x / max(x.shape[0], 1)))


@needs("generators")
def _():
    state = random.getstate()
    captured(lambda x: x * random.random())
    return random.getstate() == state


@needs("data_assignments")
def _():
    def assign(x):
        y = -x
        y.data = x.exp()
        return y

    return torch.equal(captured(assign).module()(X), X.exp())


@needs("check_messages")
def _():
    program = captured(lambda x: torch._check(x[0, 0].item() > 0, lambda: "too small") or -x)
    return "too small" in program.graph_module.meta["check_messages"].values()


@needs("counters", "later calls depend on it")
def _():
    """A count that only a log reads is no reason to refuse a model."""

    def count(m, x):
        m.calls += 1
        m.is_late = bool(m.calls > 100)
        return -x

    module = Lambda(count, calls=0).eval()
    return Tracer(StateFinder(EagerModule(module)), Example.of_call((X,), {}), None).first()


IN_TORCHVISION = ["batched_nms", "few_boxes", "count_of_regions", "box_coder"]


@needs("batched_nms", NEEDS_DATA)
def _():
    from torchvision.ops import batched_nms

    return captured(lambda x: batched_nms(b := some_rows(x), b[:, 0], b[:, 1].long(), 0.5))


@needs("few_boxes")
def _():
    from torchvision.ops import nms

    kept = rows_of_result(captured(lambda x: nms(x, x[:, 0], 0.5))).node
    return kept.shape_env.var_to_range[kept.expr].lower == 0


@needs("count_of_regions", NEEDS_DATA)
def _():
    from torchvision.ops import MultiScaleRoIAlign

    def pooled(m, boxes, fine, coarse):
        return m.pool({"fine": fine, "coarse": coarse}, [some_rows(boxes)], [(8, 8)])

    pool = MultiScaleRoIAlign(["fine", "coarse"], 1, 1)
    return captured(pooled, X, torch.ones(1, 1, 4, 4), torch.ones(1, 1, 2, 2), pool=pool)


@needs("box_coder", NEEDS_DATA)
def _():
    from torchvision.models.detection._utils import BoxCoder

    return captured(lambda x: BoxCoder((1.0,) * 4).decode(b := some_rows(x), [b]))


def outcome(case):
    try:
        with warnings.catch_warnings(action="ignore"):
            return "right" if case() else "wrong"
    except ExportError as error:
        return str(error)


def assert_needed(name):
    case, symptom = CASES[name]
    with mock.patch.dict(patches.PATCHES, {name: lambda *_: contextlib.nullcontext()}):
        assert re.search(symptom, outcome(case))


def assert_enough(name):
    assert outcome(CASES[name][0]) == "right"
