"""Well-formed files that ask for something unsafe. One of each kind."""

import json

import numpy as np
import pytest
from files.building import Builder

import rushlight
from rushlight.compiler.graph.operators import OPERATORS
from rushlight.compiler.graph.operators.signatures import parameters_of
from rushlight.compiler.schedule.memory import Arena
from rushlight.errors import ExecutionError, FormatError, LimitError, UnsupportedError
from rushlight.formats import schema
from rushlight.formats.metadata import Metadata

X = np.arange(6, dtype=np.float32)


def test_every_operator_says_what_it_takes():
    for name, function in OPERATORS.items():
        signature, kinds = parameters_of(function)
        assert set(signature.parameters) - set(kinds) <= {"out", "combine"}, name


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cumsum.out", [0.5, None], r"argument 1 \(dim\) must be a fixed integer.*not 0.5"),
        ("cumsum.out", [0, 99], "no element type 99"),
        ("cumsum.out", [0, 23], "float8_e5m2 are not supported"),
        ("view_copy.out", [[True, 6]], r"must be a list.*not \[True, 6\]"),
        ("flip.out", [0], r"argument 1 \(dims\) must be a list"),
        ("mm.out", [None], "must be a tensor, not None"),
        ("exp.out", [1], "cannot take 2 arguments"),
        ("hypot.out", [], "cannot take 1 arguments"),
        ("gelu.out", [7], "must be a string"),
        ("amax.out", [[0], 7], "must be a fixed bool"),
        ("constant_pad_nd.out", [[2**62, -(2**62)], 0], r"within 2\*\*32"),
        ("as_strided_copy.out", [[6], [2**32], 0], "the view needs"),
        ("view_copy.out", [[1] * 100 + [6]], "a list of 101 numbers is too long"),
        ("split_copy.Tensor_out", [1, 0], "counts of parts and of results"),
    ],
)
def test_an_argument_is_refused_by_name(name, arguments, message):
    b = Builder()
    result = b.call(name, b.input(6), *arguments, b.tensor(6))
    with pytest.raises(UnsupportedError, match=f"aten::{name} in instruction 0: .*{message}"):
        rushlight.load(b.program(result))


def test_a_position_from_data_cannot_wrap_around():
    b = Builder()
    x, start = b.input(6), b.item(b.input(1, dtype="int64"))
    model = rushlight.load(b.program(b.call("narrow_copy.out", x, 0, start, 2, b.tensor(2))))
    np.testing.assert_array_equal(model(X, np.array([-3])), [3, 4])
    for start in (5, 2**63 - 1, 2**63 - 2, -(2**63)):
        with pytest.raises(ExecutionError):
            model(X, np.array([start]))


def test_a_stride_from_data_cannot_wrap_around():
    b = Builder()
    x, stride = b.input(6), b.item(b.input(1, dtype="int64"))
    model = rushlight.load(
        b.program(b.call("as_strided_copy.out", x, [5], [stride], 0, b.tensor(5)))
    )
    np.testing.assert_array_equal(model(X, np.array([1])), X[:5])
    with pytest.raises(ExecutionError, match="too large to compute with"):
        model(X, np.array([2**62]))


def test_a_number_cannot_grow_without_end():
    b, number = Builder(), 3
    for _ in range(60):
        number = b.number("mul", number, number)
    with pytest.raises(UnsupportedError, match="does not fit in 64 bits"):
        rushlight.load(b.program(number))


def test_a_size_squared_again_and_again_is_compiled():
    b = Builder()
    number = b.item(b.input(1, dtype="int64"))
    for _ in range(24):
        number = b.number("sub", b.number("mul", number, number), 1)
    assert rushlight.load(b.program(number))(np.array([0])) == 0


def test_a_long_chain_of_floats_is_compiled():
    b = Builder()
    number = b.item(b.input(1), 0.0)
    for _ in range(700):
        number = b.call("executorch_prim::add.Scalar", number, 1.0, 0.0)
    assert rushlight.load(b.program(number))(X[:1]) == 700


def test_a_long_chain_of_views_is_compiled():
    b, expected = Builder(), np.arange(210, dtype=np.float32)
    x = b.input(210)
    for rows in [2, 15, 7, 10, 21, 6] * 6:
        x = b.call("view_copy.out", x, [rows, -1], b.tensor(rows, 210 // rows))
        x = b.call("flip.out", x, [0], b.tensor(rows, 210 // rows))
        x = b.call("permute_copy.out", x, [1, 0], b.tensor(210 // rows, rows))
        expected = expected.reshape(rows, -1)[::-1].T
    np.testing.assert_array_equal(rushlight.load(b.program(x))(np.arange(210, dtype="f")), expected)


def test_a_long_chain_of_sizes_is_compiled():
    b = Builder()
    x, cut = b.input(6, varies=True), b.item(b.input(1, dtype="int64"))
    for _ in range(20):
        x = b.call("slice_copy.Tensor_out", x, 0, cut, None, 1, b.tensor(6, varies=True))
    np.testing.assert_array_equal(rushlight.load(b.program(x))(X, np.array([-4])), X[-4:])


def test_a_jump_cannot_skip_a_check():
    b = Builder()
    x, at, taken = b.input(6), b.item(b.input(1, dtype="int64")), b.input(1, dtype="bool")
    b.jump(taken, 3)
    chosen = b.call("select_copy.int_out", x, 0, at, b.tensor())
    with pytest.raises(UnsupportedError, match="a jump may have skipped"):
        rushlight.load(b.program(b.call("neg.out", chosen, b.tensor())))


def test_a_jump_cannot_enter_a_loop():
    b = Builder()
    x, taken = b.input(6), b.input(1, dtype="bool")
    b.jump(taken, 3)
    b.call("neg.out", b.call("neg.out", x, b.tensor(6)), b.tensor(6))
    b.jump(taken, 2)
    with pytest.raises(UnsupportedError, match="entered elsewhere than at its start"):
        rushlight.load(b.program(x))


def test_a_move_keeps_its_kind():
    b = Builder()
    b.calls.append(schema.MoveCall(b.value("text"), b.input(1)))
    with pytest.raises(FormatError, match="to be Int, not String"):
        rushlight.load(b.program())


def test_folding_does_not_outrun_a_check_on_data():
    b = Builder()
    repeats = b.tensor(2, dtype="int64", stored=[2**40, 1])
    made = b.call("repeat_interleave.Tensor_out", repeats, 3, b.tensor(3, dtype="int64"))
    model = rushlight.load(b.program(b.call("mul.out", made, b.input(3), b.tensor(3))))
    with pytest.raises(ExecutionError, match="the repeats exceed"):
        model(X[:3])


def test_folding_does_not_outrun_a_check_on_sizes():
    b, far = Builder(), 2**31 - 9
    length, table = b.item(b.input(1, dtype="int64")), b.tensor(6, stored=X)
    length = b.number("add", b.number("mod", b.number("sym_max", length, 0), far + 1), 1)
    view = b.call("as_strided_copy.out", table, [length], [1], 0, b.tensor(far + 1, varies=True))
    grown = b.call("exp.out", b.call("select_copy.int_out", view, 0, far, b.tensor()), b.tensor())
    model = rushlight.load(b.program(b.call("mul.out", grown, b.input(3), b.tensor(3))))
    with pytest.raises(ExecutionError, match="out of range"):
        model(np.array([2]), X[:3])


@pytest.mark.parametrize(
    ("name", "usual", "endless"),
    [("special_legendre_polynomial_p.out", 3, 1e15), ("special_zeta.out", 0.5, -1e15 - 0.5)],
)
def test_no_single_element_takes_for_ever(name, usual, endless):
    b, options = Builder(), {"dtype": "float64"}
    result = b.call(name, b.input(1, **options), b.input(1, **options), b.tensor(1, **options))
    model = rushlight.load(b.program(result))
    assert np.isfinite(model(np.array([2.0]), np.array([usual], float)))
    with pytest.raises(ExecutionError, match="is beyond 1,048,576"):
        model(np.array([2.0]), np.array([endless]))


def test_state_may_lie_at_an_odd_address():
    b = Builder()
    state = b.tensor(6)
    model = rushlight.load(b.program(b.call("add.out", state, b.input(6), 1, state)))
    model(X)
    np.testing.assert_array_equal(model(X), 2 * X)


def _nested(depth):
    tree = {"type": None}
    for _ in range(depth):
        tree = {"type": "builtins.list", "context": None, "children_spec": [tree]}
    return json.dumps([1, tree])


@pytest.mark.parametrize("tree", [_nested(200), "T1#1(" * 5000 + "$", "1" * 200_000], ids=len)
def test_a_structure_is_not_nested_without_end(tree):
    b = Builder()
    b.trees = "", tree
    with pytest.raises(FormatError, match="the structure of the results"):
        rushlight.load(b.program(b.input(1)))


@pytest.mark.parametrize(
    "text",
    [
        '"methods": {}, "properties": {"a": ' + "[" * 400 + "]" * 400 + "}",
        '"properties": {}, "methods": {"f": {"inputs": [], "symbols": {}, "modules": ["\\ud800"]}}',
    ],
    ids=["deep", "half a character"],
)
def test_metadata_that_nothing_could_print(text):
    with pytest.raises(FormatError, match="damaged metadata"):
        Metadata.from_bytes(f'{{"version": 1, {text}}}'.encode(), "model.pte")


@pytest.mark.parametrize(
    ("name", "options", "expected"), [("sum.IntList_out", [[0]], 3j), ("cumsum.out", [0], [1j, 3j])]
)
def test_a_complex_form_gets_the_defaults_of_its_operator(name, options, expected):
    b, kind = Builder(), {"dtype": "complex64"}
    result = b.call(name, b.input(2, **kind), *options, b.tensor(*np.shape(expected), **kind))
    np.testing.assert_array_equal(
        rushlight.load(b.program(result))(np.array([1j, 2j], "F")), expected
    )


def test_a_vast_stride_costs_nothing():
    b, shape = Builder(), (1, 32, 2**31 - 1, 3)
    weight, options = b.tensor(32, 32, 3, 3, stored=[1] * 9216), ([2**30, 1], [0, 1], [1, 1])
    result = b.tensor(1, 32, 2, 3, varies=True)
    x = b.call("expand_copy.out", b.input(1, 32, 1, 3), list(shape), False, b.tensor(*shape))
    b.call("convolution.out", x, weight, None, *options, False, [0], 1, result)
    with pytest.raises(LimitError, match="'memory'"):
        rushlight.load(b.program(result))


def test_a_sign_copied_in_float64_narrows_to_float16():
    b = Builder()
    size, sign = (b.input(1, dtype="float64") for _ in range(2))
    model = rushlight.load(b.program(b.call("copysign.out", size, sign, b.tensor(1, dtype="half"))))
    assert model(np.array([2.5]), np.array([-0.0])) == -2.5


@pytest.mark.parametrize(
    ("name", "operands", "options", "message"),
    [
        ("masked_scatter.out", ["int8", "bool", "int32"], [], "int8 cannot take int32"),
        ("div.out", ["complex64"] * 2, ["floor"], "cannot take 3 arguments"),
        ("embedding_dense_backward.out", ["float32", "int64"], [2, 0, False], "be a scalar"),
    ],
)
def test_tensors_that_do_not_suit_an_operator(name, operands, options, message):
    b = Builder()
    result = b.call(name, *(b.input(dtype=each) for each in operands), *options, b.tensor())
    with pytest.raises(UnsupportedError, match=message):
        rushlight.load(b.program(result))


def test_a_computed_float_takes_the_type_of_the_tensor():
    b = Builder()
    x, correction = b.input(6), b.item(b.input(1), 0.0)
    model = rushlight.load(
        b.program(b.call("var.correction_out", x, None, correction, False, b.tensor()))
    )
    assert model(X, X[2:3]) == X.var(ddof=2)


def test_a_transposed_convolution_needs_something_to_spread():
    b, options = Builder(), ([2], [0], [1], True, [0], 1)
    x, weight = b.input(1, 1, 6, varies=True), b.input(1, 1, 4)
    result = b.call("convolution.out", x, weight, None, *options, b.tensor(1, 1, 14, varies=True))
    with pytest.raises(ExecutionError, match="1 window at least, and has 0"):
        rushlight.load(b.program(result))(X[None, None, :0], X[None, None, :4])


def test_a_part_that_lacks_the_joined_axis_is_refused():
    b = Builder()
    result = b.call("cat.out", schema.TensorList([b.input(2, 3), b.input(2)]), 1, b.tensor(2, 4))
    with pytest.raises(UnsupportedError, match="the ranks of the parts must match"):
        rushlight.load(b.program(result))


def test_scalars_have_no_axis_to_join():
    b = Builder()
    result = b.call("cat.out", schema.TensorList([b.input(), b.input(2)]), 0, b.tensor(3))
    with pytest.raises(UnsupportedError, match="scalars cannot be concatenated"):
        rushlight.load(b.program(result))


def test_many_tensors_that_live_at_once_are_not_compared_in_pairs(monkeypatch):
    b, kept = Builder(), []
    x = b.input(1, 6)
    for _ in range(1100):
        kept.append(x := b.call("_softmax.out", x, 1, False, b.tensor(1, 6)))
    for each in reversed(kept):
        x = b.call("add.out", x, each, 1, b.tensor(1, 6))
    crowds, compare = [], Arena._barred_distances
    monkeypatch.setattr(
        Arena, "_barred_distances", lambda a: crowds.append(len(a.first)) or compare(a)
    )
    monkeypatch.setenv("RUSHLIGHT_SKIP", "inline_pointwise,fuse_epilogues")
    latest, expected = X, 0
    for _ in kept:
        latest = np.exp(latest) / np.exp(latest).sum()
        expected += latest
    np.testing.assert_allclose(rushlight.load(b.program(x))(X[None])[0], expected + latest, 1e-4)
    assert crowds == [0]  # only `prepare`


def test_a_name_that_each_instruction_would_copy():
    b = Builder()
    with pytest.raises(FormatError, match="a name of 100,006 characters"):
        rushlight.load(b.program(b.call("a" * 100_000, b.input(1), b.tensor(1))))
