import operator

import pytest
import torch
from exir.support import Lambda, Stock, assert_same, exported, plan_of, read, targets_of
from torch import nn

import rushlight
from rushlight.backends.example.lowering import ExamplePartitioner
from rushlight.backends.example.running import ExampleRunner
from rushlight.errors import ExportError, FormatError, UnsupportedError
from rushlight.exir import ExportPass, ops, to_edge, to_edge_transform_and_lower
from rushlight.exir.backend import (
    BackendDetails,
    CompileSpec,
    DelegationSpec,
    LoweredBackendModule,
    Partitioner,
    PartitionResult,
    PreprocessResult,
    create_submodule_from_nodes,
    get_lowered_submodules,
    tag_supported_nodes,
    to_backend,
)
from rushlight.formats import NamedDataStore, schema
from rushlight.formats.ptd import DataFile

aten = ops.edge.aten
call_delegate = torch.ops.higher_order.executorch_call_delegate
X = torch.linspace(-1, 1, 6).reshape(2, 3)
SPECS = [CompileSpec("level", b"\x03")]


class Listing(BackendDetails):
    """Its payload lists the operators, and it stores each weight by key."""

    @staticmethod
    def preprocess(edge_program, compile_specs):
        store = NamedDataStore()
        for name, tensor in edge_program.state_dict.items():
            tag = "biases" if name.endswith("bias") else None
            store.add_named_data(name, tensor.detach(), external_tag=tag)
        payload = " ".join(target.__name__ for target in targets_of(edge_program)).encode()
        return PreprocessResult(payload, {0: (1,)}, store.get_named_data_store_output())


class Takes(Partitioner):
    def __init__(self, *targets, whole=(), accepts=None):
        super().__init__()
        self.targets, self.whole, self.accepts = targets, list(whole), accepts

    def partition(self, exported_program):
        spec = DelegationSpec("Listing", SPECS)
        tags = tag_supported_nodes(exported_program, lambda n: n.target in self.targets, spec)
        return PartitionResult(exported_program, tags)

    def ops_to_not_decompose(self, ep):
        return self.whole, self.accepts


def edge_of(function, *inputs, **options):
    return to_edge(exported(function, *inputs, **options)).exported_program()


def lowered_in(program):
    return [module for _, module, _ in get_lowered_submodules(program.graph_module)]


def payloads_of(edge):
    return [module.processed_bytes for module in lowered_in(edge.exported_program())]


def nodes_of(program, *targets):
    return [node for node in program.graph.nodes if node.target in targets]


@pytest.mark.parametrize("has_program", [True, False])
def test_a_lowered_module_has_four_read_only_values(has_program):
    program = edge_of(torch.sin, X) if has_program else None
    lowered = LoweredBackendModule(program, "Moo", b"moo", SPECS)
    assert isinstance(lowered, nn.Module)
    names = ("original_module", "backend_id", "processed_bytes", "compile_specs")
    for name, value in zip(names, (program, "Moo", b"moo", SPECS), strict=True):
        assert getattr(lowered, name) is getattr(lowered, f"_{name}") == value
        with pytest.raises(AttributeError):
            setattr(lowered, name, 1)


def test_calling_it_runs_the_original_program():
    lowered = LoweredBackendModule(edge_of(torch.add, X, X + 1), "Moo", b"moo", [])
    assert_same([lowered(X, X), call_delegate(lowered, X, X)], [X + X] * 2)
    with pytest.raises(ExportError, match="no original program"):
        LoweredBackendModule(None, "Moo", b"", [])(X)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("held", [False, True])
def test_it_survives_export_as_one_node(strict, held):
    first = LoweredBackendModule(edge_of(torch.sin, X), "Moo", b"sin", [])
    second = LoweredBackendModule(edge_of(torch.cos, X), "Moo", b"cos", [])

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            if held:
                self.first, self.second = first, second

        def forward(self, x):
            if held:
                return self.second(self.first(x) + 1)
            return call_delegate(second, call_delegate(first, x) + 1)

    program = torch.export.export(Model(), (X,), strict=strict)
    for stage in (program, to_edge(program).transform([ExportPass()]).exported_program()):
        calls = nodes_of(stage, call_delegate)
        assert [call.args[0].target for call in calls] == ["lowered_module_0", "lowered_module_1"]
        assert [module.processed_bytes for module in lowered_in(stage)] == [b"sin", b"cos"]
        assert_same(stage.module()(X), (X.sin() + 1).cos())


def test_it_is_emitted_inline_and_serialized_to_a_segment():
    lowered = LoweredBackendModule(edge_of(torch.add, X, X + 1), "Moo", b"moo", SPECS)
    module = Lambda(lambda m, x, y: m.inner(m.inner(x, y), y), inner=lowered)
    program = to_edge(torch.export.export(module, (X, X + 1))).to_executorch()
    file = read(program)

    plan = plan_of(program)
    calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
    assert calls == [schema.DelegateCall(0, [0, 1, 2]), schema.DelegateCall(1, [2, 1, 3])]
    inline = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
    assert plan.delegates == [schema.BackendDelegate("Moo", inline, SPECS)] * 2
    assert [each.data for each in program.executorch_program.backend_delegate_data] == [b"moo"]

    stored = file.program.execution_plan[0].delegates[0]
    offset, size = file.delegate_span(stored)
    assert stored.processed.location == schema.DataLocation.SEGMENT
    assert file.data[offset : offset + size] == b"moo"


def test_lowering_a_whole_program():
    program = edge_of(lambda x: x.sin().cos(), X)
    lowered = to_backend("Listing", program, SPECS)
    assert (lowered.processed_bytes, lowered.compile_specs) == (b"sin.default cos.default", SPECS)
    assert_same(lowered(X), X.sin().cos())
    emitted = rushlight.export(lowered, (X,))
    assert emitted.delegate_map == {"forward": {0: {"name": "Listing", "delegate_map": {0: (1,)}}}}
    with pytest.raises(ExportError, match="no backend 'Absent'"):
        to_backend("Absent", program, [])
    with pytest.raises(ExportError, match=r"not \(ExportedProgram, str\)"):
        to_backend(program, "Listing")


def test_lowered_modules_nest():
    linear = nn.Linear(3, 3)
    inner = to_backend("Listing", to_edge(torch.export.export(linear, (X,))).exported_program(), [])
    outer = to_backend("Listing", edge_of(lambda m, x: m.inner(x).sin(), X, inner=inner), [])
    model = Lambda(lambda m, x: m.outer(x * 2) + x, outer=outer)
    program = to_edge(torch.export.export(model, (X,))).to_executorch()
    assert_same(program.exported_program().module()(X), linear(X * 2).sin() + X)
    assert len(plan_of(program).delegates) == 1
    assert "weight" in read(program).named_data


def test_a_partitioner_can_take_a_delegate_into_another():
    edge = to_edge(exported(lambda x: x.sin().cos().exp(), X)).to_backend(Takes(aten.sin.default))
    nested = edge.to_backend(Takes(call_delegate, aten.cos.default)).exported_program()
    (outer,) = lowered_in(nested)
    assert [each.processed_bytes for each in lowered_in(outer.original_module)] == [b"sin.default"]
    assert_same(nested.module()(X), X.sin().cos().exp())


def test_partitions_own_their_constants_and_store_named_data(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    edge = to_edge(torch.export.export(model, (X,)))
    before = str(edge.exported_program().graph)
    lowered = edge.to_backend(Takes(aten.addmm.default, aten.permute_copy.default))

    program = lowered.exported_program()
    held = [set(module.original_module.state_dict) for module in lowered_in(program)]
    assert held == [{"0.weight", "0.bias"}, {"2.weight", "2.bias"}]
    assert not program.state_dict
    assert_same(program.module()(X), model(X))
    assert str(edge.exported_program().graph) == before
    program.validate()

    emitted = lowered.to_executorch()
    emitted.write_tensor_data_to_file(tmp_path)
    assert {"0.weight", "2.weight"} < set(read(emitted).named_data)
    assert set(DataFile((tmp_path / "biases.ptd").read_bytes(), "").entries) == {"0.bias", "2.bias"}


def test_a_constant_that_is_also_used_outside_stays_and_state_is_passed_in():
    def function(self, x):
        return self.total.add_(x * self.scale) / self.scale

    edge = to_edge(exported(function, X, scale=X + 3, total=torch.ones(2, 3)))
    program = edge.to_backend(Takes(aten.mul.Tensor, aten.add.Tensor)).exported_program()
    assert set(lowered_in(program)[0].original_module.state_dict) == {"scale"}
    assert set(program.state_dict) == {"scale", "total"}
    module = program.module()
    assert_same([module(X), module(X)], [(1 + n * X * (X + 3)) / (X + 3) for n in (1, 2)])


def test_partitions_with_lists_and_dynamic_sizes():
    def function(x):
        a, b = x.sin().split([1, 2], 1)
        return (a.exp() + b).view(x.shape[0] * 2), b

    axes = ({0: torch.export.Dim("n", max=9)},)
    partitioner = Takes(
        aten.sin.default, aten.split_with_sizes_copy.default, aten.view_copy.default
    )
    edge = to_edge(exported(function, X, dynamic=axes)).to_backend(partitioner)
    x = torch.randn(7, 3)
    assert_same(edge.exported_program().module()(x), function(x))
    assert len(read(edge.to_executorch()).program.execution_plan[0].delegates) == 2


def test_operators_are_kept_whole_for_the_backend_that_asks():
    program = torch.export.export(nn.Sequential(nn.Linear(3, 3), nn.Tanh()), (X,))
    linear, addmm = aten.linear.default, aten.addmm.default

    def payloads(*partitioners):
        return payloads_of(to_edge_transform_and_lower(program, partitioner=list(partitioners)))

    both = payloads(Takes(linear, whole=[linear]), Takes(aten.tanh.default))
    assert both == [b"linear.default", b"tanh.default"]
    assert payloads(Takes(addmm, aten.tanh.default, whole=[linear])) == [
        b"addmm.default",
        b"tanh.default",
    ]
    assert payloads(Takes(linear, addmm, whole=[linear], accepts=lambda _: False)) == [
        b"addmm.default"
    ]


def test_each_method_can_have_its_own_partitioner():
    edge = to_edge({name: exported(torch.sin, X) for name in "ab"})
    lowered = edge.to_backend({"a": Takes(aten.sin.default)})
    assert [len(lowered_in(lowered.exported_program(name))) for name in "ab"] == [1, 0]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cycle", "leaves them and then comes back"),
        ("tag", "partition_tags lacks"),
        ("edit", "only tag"),
    ],
)
def test_faulty_partitioners_are_refused(fault, message):
    class Faulty(Partitioner):
        def partition(self, program):
            for node in nodes_of(program, aten.sin.default, aten.exp.default):
                node.meta["delegation_tag"] = "both"
                node.target = aten.tan.default if fault == "edit" else node.target
            return PartitionResult(
                program, {} if fault == "tag" else {"both": DelegationSpec("Listing", [])}
            )

    with pytest.raises(ExportError, match=message):
        to_backend(edge_of(lambda x: x.sin().cos().exp(), X), Faulty())


@pytest.mark.parametrize(
    ("function", "targets", "count"),
    [
        (lambda x: (x.sin() * x).cos(), [aten.sin.default, aten.mul.Tensor], 1),
        (lambda x: (s := x.sin(), s.exp() - (s * x)), [aten.sin.default, aten.mul.Tensor], 2),
        (lambda x: x.sin().split(1, 1)[1].cos(), [aten.split_with_sizes_copy.default], 3),
        (lambda x: x.max(0)[0].sin(), [aten.max.dim, operator.getitem], 1),
    ],
    ids=["one", "two", "list", "item"],
)
def test_a_submodule_returns_one_flat_list(function, targets, count):
    program = edge_of(function, X)
    module = program.graph_module
    submodule, call = create_submodule_from_nodes(module, nodes_of(program, *targets), "tag")

    assert (call.op, module.get_submodule(call.target)) == ("call_module", submodule)
    assert call.graph is module.graph and not nodes_of(program, targets[0])
    (outputs,) = submodule.graph.output_node().args
    assert isinstance(outputs, list) and len(outputs) == count
    module.graph.lint()
    assert_same(module(X), function(X))


def test_a_submodule_that_would_need_its_own_result_is_refused_and_changes_nothing():
    program = edge_of(lambda x: x.sin().cos().exp(), X)
    before, nodes = str(program.graph), nodes_of(program, aten.sin.default, aten.exp.default)
    with pytest.raises(ExportError, match="comes back"):
        create_submodule_from_nodes(program.graph_module, nodes, "tag")
    assert str(program.graph) == before


def test_stock_runs_a_delegate_that_we_partition_and_emit(monkeypatch):
    from executorch import exir
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    from rushlight.exir.backend import details

    monkeypatch.setattr(details, "_BACKENDS", dict(details._BACKENDS))  # we have one of this name

    class XnnpackBackend(BackendDetails):
        @staticmethod
        def preprocess(edge_program, compile_specs):
            # Stock compiles the payload, which is the one part that is not ours.
            again = torch.export.export(edge_program.module(), (X,))
            theirs = exir.to_edge_transform_and_lower(again, partitioner=[XnnpackPartitioner()])
            (lowered,) = lowered_in(theirs.exported_program())
            store, output = NamedDataStore(), lowered.named_data_store_output
            for key, entry in output.pte_data.items():
                store.add_named_data(key, output.buffers[entry.buffer_index], entry.alignment)
            return PreprocessResult(
                lowered.processed_bytes, None, store.get_named_data_store_output()
            )

    class LinearLayers(Takes):
        def partition(self, program):
            spec = DelegationSpec("XnnpackBackend", [])
            return PartitionResult(
                program, tag_supported_nodes(program, lambda n: n.target in self.whole, spec)
            )

    model = nn.Sequential(nn.Softplus(), nn.Linear(3, 4), nn.Softmax(0))
    partitioner = LinearLayers(whole=[aten.linear.default])
    edge = to_edge_transform_and_lower(torch.export.export(model, (X,)), partitioner=[partitioner])
    program = edge.to_executorch()
    assert [delegate.id for delegate in plan_of(program).delegates] == ["XnnpackBackend"]
    assert_same(Stock(program)(X), model(X))


def test_the_example_backends_two_sides_agree():
    def function(self, x):
        y = (x * self.scale + 1).sin()
        return y, torch.add(y.tanh() - x, x, alpha=2)

    module = Lambda(function, scale=torch.tensor([1.0, 2.0, 3.0]))
    program = rushlight.export(module, (X,), backend=ExamplePartitioner()).exported_program()
    (lowered,) = lowered_in(program)
    outputs = ExampleRunner().load(lowered.processed_bytes, [])(X.numpy())
    assert_same([torch.from_numpy(output) for output in outputs], lowered(X))
    assert aten.add.Tensor in targets_of(program)

    with pytest.raises(UnsupportedError, match=r"aten\.cos"):
        to_backend("ExampleBackend", edge_of(torch.cos, X), [])
    with pytest.raises(FormatError, match="damaged"):
        ExampleRunner().load(lowered.processed_bytes[:-1], [])
