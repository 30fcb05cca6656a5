"""Edge programs, passes, options and emission."""

import itertools
import random

import pytest
import torch
from exir.support import (
    Stock,
    assert_same,
    exported,
    operators_of,
    plan_of,
    read,
    targets_of,
    values_of,
)
from torch import nn

from rushlight.errors import ExportError, UnsupportedError
from rushlight.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    ExportPass,
    MemoryPlanningPass,
    PassResult,
    emit_program,
    ops,
    to_edge,
    to_edge_transform_and_lower,
)
from rushlight.exir.emit.memory import Block, place_blocks
from rushlight.formats import schema

aten = ops.edge.aten
X = torch.arange(6.0).reshape(2, 3)


class AddBecomesMul(ExportPass):
    def call_operator(self, op, args, kwargs, meta):
        return super().call_operator(
            aten.mul.Tensor if op == aten.add.Tensor else op, args, kwargs, meta
        )


def test_the_edge_graph_is_functional_with_views_as_copies_and_runs():
    def function(x):
        a, b = (x * x).split(1)
        return (a.view(3, 1).t() + b).add_(a)

    original = exported(function, X)
    before = str(original.graph)
    edge = to_edge(original).exported_program()
    assert {aten.split_with_sizes_copy.default, aten.view_copy.default, aten.add.Tensor} <= set(
        targets_of(edge)
    )
    operators = [target for target in targets_of(edge) if hasattr(target, "_schema")]
    assert not any(operator.is_view or operator._schema.is_mutable for operator in operators)
    assert_same(edge.module()(X), function(X))
    assert str(original.graph) == before
    edge.validate()


def test_an_edge_program_is_its_own_edge_program():
    edge = to_edge(exported(lambda x: x[None].expand(2, 2, 3).split(1)[0].squeeze(0) + 1, X))
    again = to_edge(edge.exported_program())
    assert targets_of(again.exported_program()) == targets_of(edge.exported_program())


def test_the_validity_check_names_operators_and_can_be_skipped():
    program = exported(lambda x: torch.cummax(x, 0)[0], X)
    with pytest.raises(UnsupportedError, match=r"aten\.cummax"):
        to_edge(program)
    for config in (
        EdgeCompileConfig(_check_ir_validity=False),
        EdgeCompileConfig(_core_aten_ops_exception_list=[aten.cummax.default]),
    ):
        edge = to_edge(program, compile_config=config)
        assert aten.cummax.default in targets_of(edge.exported_program())


def test_preserved_operators_stay_whole():
    linear = nn.Linear(3, 2)
    config = EdgeCompileConfig(preserve_ops=[aten.linear.default])
    program = to_edge(torch.export.export(linear, (X,)), compile_config=config).to_executorch()
    assert operators_of(program) == ["aten::linear.out"]
    assert_same(Stock(program)(X), linear(X))


def test_several_methods_and_constant_methods():
    constants = {
        "size": 3,
        "rate": 0.5,
        "on": True,
        "name": "é",
        "ids": [1, 2],
        "type": torch.int64,
    }
    edge = to_edge(
        {"sin": exported(torch.sin, X), "cos": exported(torch.cos, X)}, constants | {"x": X}
    )
    assert (edge.methods, edge.config_methods) == ({"sin", "cos"}, {*constants, "x"})
    assert targets_of(edge.exported_program("cos")) == [aten.cos.default]

    program = edge.to_executorch()
    stock = Stock(program)
    assert_same([stock(X, method="sin"), stock(X, method="cos")], [X.sin(), X.cos()])
    assert [stock(method=name) for name in constants] == [[3], [0.5], [True], ["é"], [1, 2], [4]]
    assert_same(stock(method="x"), X)
    assert plan_of(program, "x").non_const_buffer_sizes == [0]
    assert targets_of(program.exported_program("sin")) == [aten.sin.default]


def test_bad_methods_are_named():
    program = exported(torch.sin, X)
    with pytest.raises(ExportError, match="no method 'encode'"):
        to_edge(program).exported_program("encode")
    with pytest.raises(ExportError, match="encode"):
        to_edge(program).transform({"encode": []})
    with pytest.raises(ExportError, match=r"'forward'.*Linear"):
        to_edge(nn.Linear(1, 1))
    with pytest.raises(ExportError, match="both a method and a constant method"):
        to_edge(program, {"forward": 1}).to_executorch()
    with pytest.raises(UnsupportedError, match="constant method 'odd'"):
        to_edge(program, {"odd": object()}).to_executorch()


def test_transform_gives_a_new_manager_and_can_choose_methods():
    edge = to_edge({name: exported(lambda x: x + x, X) for name in "ab"})
    stock = Stock(edge.transform({"a": [AddBecomesMul()]}).to_executorch())
    assert_same([stock(X, method="a"), stock(X, method="b")], [X * X, X + X])
    assert targets_of(edge.exported_program("a")) == [aten.add.Tensor]


def test_a_pass_can_add_operators_constants_and_scalars():
    class Rescale(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            result = super().call_operator(op, args, kwargs, meta)
            if op != aten.relu.default:
                return result
            assert result.to_tensor().shape[1] == 3
            scaled = super().call_operator(aten.mul.Tensor, (result, X[1]), {}, meta)
            return super().call_operator(aten.add.Tensor, (scaled, 0.5), {}, meta)

    axes = ({0: torch.export.Dim("n", max=9)},)
    program = torch.export.export(
        nn.Sequential(nn.ReLU(), nn.Flatten(0)), (X,), dynamic_shapes=axes
    )
    edge = to_edge_transform_and_lower(program, transform_passes=[Rescale()])
    x = torch.randn(7, 3)
    expected = (x.relu() * X[1] + 0.5).flatten()
    assert_same(edge.exported_program().module()(x), expected)
    assert_same(Stock(edge.to_executorch())(x), expected)
    assert read(edge.to_executorch()).metadata.methods["forward"].modules.count("0") >= 3


def test_a_pass_can_edit_the_graph_by_hand():
    class SumRows(ExportPass):
        def call(self, graph_module):
            for node in graph_module.graph.nodes:
                if node.target == aten.sin.default:
                    node.target, node.args = aten.sum.dim_IntList, (*node.args, [0])
            return PassResult(graph_module, True)

    edge = to_edge(exported(lambda x: x.sin().cos(), X))
    program = edge.to_executorch(ExecutorchBackendConfig(passes=[SumRows()]))
    assert_same(Stock(program)(X), X.sum(0).cos())
    assert aten.sin.default in targets_of(edge.exported_program())


def test_a_pass_keeps_state_and_the_bounds_of_data_dependent_sizes():
    edge = to_edge(
        exported(lambda m, x: (m.total.add_(x) - 2).nonzero(), X, total=torch.ones(2, 3))
    )
    stock = Stock(edge.transform([AddBecomesMul()]).to_executorch())
    assert_same([stock(X), stock(X)], [(X - 2).nonzero(), (X * X - 2).nonzero()])


def test_a_failing_pass_is_named():
    def broken(graph_module):
        raise KeyError("oops")

    with pytest.raises(ExportError, match=r"pass broken failed, at test_edge\.py.*: KeyError"):
        to_edge(exported(torch.sin, X)).transform([broken])


def test_add_with_alpha_holds_three_tensors_and_two_doubles():
    program = exported(lambda x, y, a: torch.add(x, y, alpha=a), X, X + 1, 1.5)
    emitted = to_edge(program).to_executorch()
    kinds = [type(value.val).__name__ for value in plan_of(emitted).values]
    assert sorted(kinds) == ["Double"] * 2 + ["Tensor"] * 3
    assert_same(Stock(emitted)(X, X, 1.5), X * 2.5)


def test_emit_program_gives_handles_counts_and_stack_traces():
    edge = to_edge(exported(lambda x: x.sin().max(0), X)).exported_program()
    output = emit_program(edge, emit_stacktrace=True, prim_getters={"answer": 42})
    assert [plan.name for plan in output.program.execution_plan] == ["forward", "answer"]
    assert output.debug_handle_map == {"forward": {0: 1, 1: 2}}
    assert output.instruction_id_to_num_outs_map == {"forward": {0: 1, 1: 2}}
    traces = output.program.execution_plan[0].chains[0].stacktrace
    assert [trace.items[-1].name for trace in traces] == ["forward"] * 2


def test_equal_constants_are_stored_once():
    program = to_edge(exported(lambda m, x: x * m.a + m.b, X, a=X + 1, b=X + 1)).to_executorch()
    assert len(program.executorch_program.constant_buffer) == 2


def test_views_are_copies_on_request():
    edge = to_edge(exported(lambda x: x.sin().view(-1).cos(), X))
    copying = edge.to_executorch(ExecutorchBackendConfig(remove_view_copy=False))
    assert "executorch_prim::et_view.default" in operators_of(edge.to_executorch())
    assert "aten::view_copy.out" in operators_of(copying)


def test_inputs_and_outputs_can_be_left_to_the_caller():
    planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    config = ExecutorchBackendConfig(memory_planning_pass={"forward": planning})
    program = to_edge(exported(lambda x: x.sin().cos(), X)).to_executorch(config)
    planned = [tensor.allocation_info is not None for tensor in values_of(program, schema.Tensor)]
    assert planned == [False, True, False]
    assert_same(Stock(program)(X), X.sin().cos())


def test_options_that_cannot_be_honoured_are_refused_by_name():
    with pytest.raises(UnsupportedError, match="run_reinplace_pass"):
        ExecutorchBackendConfig(run_reinplace_pass=True)
    with pytest.raises(UnsupportedError, match="alloc_mutable_buffers"):
        MemoryPlanningPass(alloc_mutable_buffers=False)
    with pytest.raises(UnsupportedError, match="generate_etrecord"):
        to_edge(exported(torch.sin, X), generate_etrecord=True)
    with pytest.raises(ExportError, match="segment_alignment"):
        ExecutorchBackendConfig(segment_alignment=100)


def test_a_chain_needs_two_buffers():
    chain = nn.Sequential(*[nn.Tanh() for _ in range(10)])
    program = to_edge(torch.export.export(chain, (torch.ones(64),))).to_executorch()
    assert plan_of(program).non_const_buffer_sizes == [0, 512]


@pytest.mark.parametrize("seed", range(10))
def test_blocks_alive_together_never_overlap(seed):
    draw = random.Random(seed).randrange
    blocks = [Block(draw(300), first := draw(40), first + draw(8)) for _ in range(80)]
    size = place_blocks(blocks, 16)
    assert all(block.offset % 16 == 0 and block.offset + block.size <= size for block in blocks)
    for a, b in itertools.combinations([block for block in blocks if block.size], 2):
        together = a.first <= b.last and b.first <= a.last
        assert not together or a.offset + a.size <= b.offset or b.offset + b.size <= a.offset
