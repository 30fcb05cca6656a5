"""Each limit refuses by name, can be raised, and holds on a warm cache."""

import re
from pathlib import Path

import numpy as np
import pytest
from files.building import Builder

import rushlight
from rushlight import Limits
from rushlight.cli.main import main
from rushlight.compiler.pipeline import compile_program
from rushlight.errors import ExecutionError, InputError, LimitError, UnsupportedError
from rushlight.formats import schema
from rushlight.formats.pte import ProgramFile
from rushlight.runtime import Runtime
from rushlight.standalone.platforms import choose

STORED = Path(__file__).with_name("stored")


def negation(*sizes, times=1):
    b = Builder()
    x = b.input(*sizes)
    for _ in range(times):
        x = b.call("neg.out", x, b.tensor(*sizes))
    return b.program(x)


def branches(depth):
    b = Builder()
    x = b.input(1, dtype="bool")
    for _ in range(depth):
        b.jump(x, depth + 1)
    b.call("logical_not.out", x, b.tensor(1, dtype="bool"))
    return b.program(x)


def broadcast_sum(*sizes, varies=False):
    """Of a tensor that no memory holds, with the first size given as the input's."""
    b = Builder()
    x = b.input(sizes[0], *[1] * (len(sizes) - 1), varies=varies)
    wide = b.call("expand_copy.out", x, [-1, *sizes[1:]], False, b.tensor(*sizes, varies=varies))
    return b.program(b.call("sum.out", wide, None, b.tensor()))


def countdown():
    """Loops as often as its input says."""
    b = Builder()
    n = b.input(1, dtype="int64")
    b.call("sub.Scalar_out", n, 1, 1, n)
    b.jump(b.call("eq.Scalar_out", n, 0, b.tensor(1, dtype="bool")), 0)
    return b.program(n)


@pytest.mark.parametrize(
    ("name", "program", "needed"),
    [
        ("rank", negation(*[1] * 20), 20),
        ("instructions", negation(3, times=9), 10),
        ("nesting", branches(40), 40),
        ("memory", negation(1000), 8000),
        ("work", broadcast_sum(10, 100), 1001),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_exact_and_holds_on_a_warm_cache(name, program, needed, monkeypatch):
    assert rushlight.load(program, limits=Limits(**{name: needed})).methods["forward"]
    advice = rf"limit '{name}' is {needed - 1:,}; .*Limits\({name}=N\) or RUSHLIGHT_LIMITS={name}=N"
    lower = Limits(**{name: needed - 1})
    with pytest.raises(LimitError, match=advice):
        rushlight.load(program, limits=lower)
    with pytest.raises(LimitError, match=advice):
        Runtime.get().load_program(program, limits=lower).load_method("forward")
    monkeypatch.setenv("RUSHLIGHT_LIMITS", f"{name}={needed - 1}")
    with pytest.raises(LimitError, match=advice):
        rushlight.load(program)


@pytest.mark.parametrize(
    ("name", "program"),
    [
        ("rank", negation(*[1] * 17)),
        ("nesting", branches(33)),
        ("memory", negation(2**20, 2**20)),
        ("work", broadcast_sum(2, 2**29, 2**29)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_defaults_refuse(name, program):
    with pytest.raises(LimitError, match=f"the limit '{name}'"):
        rushlight.load(program)


def test_a_shared_list_counts_at_each_use():
    b = Builder()
    x, sizes = b.input(1), b.value([b.value(1)] * 2000)
    for _ in range(600):
        b.call("view_copy.out", x, sizes, x)
    with pytest.raises(LimitError, match="'instructions' is 1,000,000"):
        rushlight.load(b.program(x))


def test_the_nodes_of_a_delegate_count():
    program = ProgramFile((STORED / "xnnpack.pte").read_bytes(), "").program
    length = len(program.execution_plan[0].chains[0].instructions)
    with pytest.raises(LimitError):
        rushlight.load(STORED / "xnnpack.pte", limits=Limits(instructions=length + 4))


def test_loop_trips_are_counted_afresh_in_each_call():
    model = rushlight.load(countdown(), limits=Limits(loop_trips=100))
    for _ in range(2):
        assert model(np.array([100])) == 0
        with pytest.raises(ExecutionError, match=r"loops do not end.*'loop_trips' is 100;"):
            model(np.array([101]))


def test_an_endless_loop_stops_under_the_defaults():
    b = Builder()
    b.jump(False, 0)
    with pytest.raises(ExecutionError, match="'loop_trips' is 10,000,000"):
        rushlight.load(b.program())()


def test_work_is_counted_at_the_sizes_of_each_call():
    model = rushlight.load(broadcast_sum(1000, 50, varies=True), limits=Limits(work=1000))
    assert model(np.ones((10, 1), np.float32)) == 500
    with pytest.raises(ExecutionError, match=r"too many operations.*'work' is 1,000;"):
        model(np.ones((30, 1), np.float32))


def test_work_adds_up_over_a_loop():
    model = rushlight.load(countdown(), limits=Limits(work=1000))
    assert model(np.array([10])) == 0
    with pytest.raises(ExecutionError, match="'work'"):
        model(np.array([2000]))


def test_work_at_load_is_limited_too():
    b = Builder()
    table = b.tensor(2, 1, 1, stored=[1, 2])
    sizes = [2, 2**29, 2**29]
    wide = b.call("expand_copy.out", table, sizes, False, b.tensor(*sizes))
    total = b.call("sum.out", wide, None, b.tensor())
    with pytest.raises(LimitError, match=r"\(prepare\).*'work'"):
        rushlight.load(b.program(b.call("mul.out", total, b.input(3), b.tensor(3))))


def test_a_32_bit_target_refuses_what_it_cannot_count():
    file = ProgramFile(broadcast_sum(2, 2**16, 2**16), "wide.pte")
    with pytest.raises(UnsupportedError, match="beyond a processor of 32 bits"):
        compile_program(file, choose("wasm32", None)[1])


@pytest.mark.parametrize(
    "command",
    [
        ["bench", "plain.pte"],
        ["build", "plain.pte", "--target", "wasm32", "-o", "out"],
        ["chat", "language.pte"],
    ],
)
def test_the_commands_take_limits_from_the_environment(command, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("RUSHLIGHT_LIMITS", "instructions=2, memory=1e9")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "sys.argv", ["rushlight", command[0], str(STORED / command[1]), *command[2:]]
    )
    with pytest.raises(SystemExit):
        main()
    assert "the limit 'instructions' is 2" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["memory", "speed=3", "rank=many", "rank=-1", "work=nan"])
def test_a_bad_setting_is_named(text, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_LIMITS", text)
    with pytest.raises(InputError, match=r"RUSHLIGHT_LIMITS must be like|must be a number"):
        rushlight.load(negation(1))


def test_limits_must_be_limits():
    with pytest.raises(InputError, match=r"must be a rushlight\.Limits, not dict"):
        rushlight.load(negation(1), limits={"rank": 3})


def test_the_manual_states_the_defaults():
    page = (Path(__file__).parents[2] / "docs" / "limits.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)`", page, re.MULTILINE)
    assert {name: eval(value) for name, value in rows} == Limits()._asdict()


def test_fixed_sizes_beyond_the_machine_are_refused_whatever_the_limit():
    with pytest.raises(ExecutionError, match=r"each call of 'forward' needs .* this machine has"):
        rushlight.load(negation(2**20, 2**21), limits=Limits(memory=2**50))


def test_a_call_that_passes_a_limit_leaves_the_state_alone():
    b = Builder()
    state, x = b.tensor(100), b.input(1000, varies=True)
    b.call(
        "index_put.out",
        state,
        schema.TensorList([b.input(1, dtype="int64")]),
        b.input(1),
        True,
        state,
    )
    b.item(b.call("sum.out", state, None, b.tensor(dtype="int64")))
    program = b.program(b.call("cumsum.out", x, 0, None, b.tensor(1000, varies=True)), state)
    model, change = (
        rushlight.load(program, limits=Limits(work=1000)),
        (np.array([0]), np.ones(1, "f")),
    )
    with pytest.raises(ExecutionError, match="'work'"):
        model(np.ones(1000, "f"), *change)
    assert model(np.ones(2, "f"), *change)[1][0] == 1
