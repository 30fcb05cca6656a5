"""The short interface, and what it refuses."""

import collections
import dataclasses
import json
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from exir.support import Lambda, assert_runs, exported, operators_of, plan_of, read
from torch import nn

import rushlight
from rushlight.errors import ExportError, UnsupportedError
from rushlight.formats import schema

X = torch.ones(2, 3)

library = torch.library.Library("exir_test", "DEF")
library.define("double(Tensor x, float by=2) -> Tensor")
library.define("double.out(Tensor x, float by=2, *, Tensor(a!) out) -> Tensor(a!)")
library.impl("double", lambda x, by=2: x * by, "CompositeExplicitAutograd")
library.define("pair(Tensor x) -> (Tensor, Tensor)")
library.impl("pair", lambda x: (x + 1, x - 1), "CompositeExplicitAutograd")
library.define("bump(Tensor(a!) x) -> ()")
library.impl("bump", lambda x: None, "CompositeExplicitAutograd")


def test_importing_is_light_and_exporting_without_torch_names_the_extra():
    script = """
import sys
sys.modules["torch"] = None
import rushlight
assert "numpy" not in sys.modules
try:
    rushlight.export(None)
except rushlight.Error as error:
    print(error)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert b".[export]" in result.stdout


def test_progress_properties_and_module_paths():
    stages, properties = [], {"labels": ["cat", "dog"]}
    model = Lambda(lambda m, x: m.body(x).sin(), body=nn.Sequential(nn.Linear(3, 2), nn.ReLU()))
    metadata = read(
        rushlight.export(model, (X,), properties=properties, progress=stages.append)
    ).metadata
    assert stages == ["Tracing", "Decomposing", "Emitting", "Checking"]
    assert metadata.properties == properties
    assert metadata.methods["forward"].modules == ["body.0", "body.0", "body.1", ""]
    with pytest.raises(rushlight.Error, match="JSON"):
        rushlight.export(model, (X,), properties={"bad": object()})


def test_tree_specs_are_executorchs():
    from executorch import exir

    program = exported(lambda x, d: {"a": x + 1, "b": [x * d["k"], (x - 1,)]}, X, {"k": X + 1})
    theirs = exir.to_edge(program).to_executorch().executorch_program.execution_plan[0]
    ours = plan_of(rushlight.export(program))
    assert vars(ours.container_meta_type) == vars(theirs.container_meta_type)


def test_containers_without_a_registered_name_become_plain_ones():
    @dataclasses.dataclass
    class Result:
        pair: tuple

    torch.export.register_dataclass(Result)
    pair = collections.namedtuple("Pair", "a b")
    program = rushlight.export(Lambda(lambda x: Result(pair(x + 1, x - 1))), (X,))
    _, tree = json.loads(plan_of(program).container_meta_type.encoded_out_str)
    assert len(tree["children_spec"][0]["children_spec"]) == 2
    assert "pair" in tree["context"]


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (nn.Dropout(), "dropout"),
        (nn.BatchNorm1d(3), "batch_norm"),
        (Lambda(lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1)), "attention"),
    ],
)
def test_training_mode_is_refused_with_the_fix(layer, name):
    model = nn.Sequential(nn.Linear(3, 3), layer)
    with pytest.raises(ExportError, match=rf"{name} in 1\).*model\.eval\(\)"):
        rushlight.export(model, (X,))
    assert model.training


def test_training_mode_that_changes_nothing_is_accepted():
    model = nn.Sequential(nn.Dropout(0), nn.BatchNorm1d(3, track_running_stats=False))
    assert_runs(model, (torch.arange(12.0).reshape(4, 3),))


def test_a_failure_to_trace_keeps_its_cause():
    with pytest.raises(ExportError, match="could not capture Lambda") as caught:
        rushlight.export(Lambda(lambda x: x if x.sum() > 0 else -x), (X,))
    assert "data-dependent" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.ReLU(),), "needs example inputs"),
        ((nn.ReLU(), X), r"tuple, such as \(x,\)"),
        ((torch.sin, (X,)), "Only a module"),
        (({"encode": nn.ReLU()},), "'encode'"),
        (({},), "at least one method"),
        ((nn.Linear(3, 3, device="meta"), (X.to("meta"),)), "weight is meta"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ExportError, match=message):
        rushlight.export(*arguments)


def test_all_that_cannot_be_written_is_listed_at_once():
    def bump(x):
        torch.ops.exir_test.bump(y := x + 1)
        return y

    model = nn.Sequential(
        Lambda(lambda x: x.new_ones(x.long().sum().item(), 3)),
        nn.ReLU(),
        Lambda(bump),
    )
    with pytest.raises(UnsupportedError) as caught:
        rushlight.export(model, (X,))
    assert "torch._check(size <= limit)): in 0" in str(caught.value)
    assert "exir_test.bump.default, a custom operator that changes its inputs: in 2" in str(
        caught.value
    )


def test_custom_operators_end_in_their_outs_and_the_return_slot():
    custom = torch.ops.exir_test
    program = rushlight.export(Lambda(lambda x: custom.pair(custom.double(x))), (X,))
    plan = plan_of(program)
    double, pair = (instruction.instr_args.args for instruction in plan.chains[0].instructions)
    assert operators_of(program) == ["exir_test::double.out", "exir_test::pair."]
    assert double == [plan.inputs[0], double[1], pair[0], pair[0]]
    assert plan.values[double[1]].val == schema.Double(2.0)
    assert pair[1:3] == plan.outputs == plan.values[pair[3]].val.items
