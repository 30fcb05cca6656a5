"""Code written for ExecuTorch, with only its imports changed."""

import copy
import gc
import pickle

import pytest
import torch
from exir.support import Stock, assert_same, exported, targets_of
from exir.test_delegation import SPECS, Takes, X, aten, edge_of, lowered_in, nodes_of
from torch import nn

import rushlight
from rushlight.backends.xnnpack.partitioner import XnnpackPartitioner
from rushlight.errors import ExportError, UnsupportedError
from rushlight.exir import (
    ExecutorchBackendConfig,
    ExportPass,
    MemoryPlanningPass,
    ProxyValue,
    to_edge,
    to_edge_transform_and_lower,
)
from rushlight.exir.backend import LoweredBackendModule, create_submodule_from_nodes, to_backend
from rushlight.formats import Cord, DataPayload, NamedDataStore, schema
from rushlight.formats.pte import ProgramFile
from rushlight.runtime.tensor import make_tensor

COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.fixture(scope="module")
def linear():
    return to_edge(torch.export.export(nn.Linear(3, 2), (X,)))


def test_to_backend_takes_keywords():
    program, partitioner = edge_of(torch.sin, X), Takes(aten.sin.default)
    for lowered in (
        to_backend("Listing", program, compile_specs=SPECS),
        to_backend("Listing", compile_specs=SPECS, edge_program=program),
        to_backend(backend_id="Listing", edge_program=program, compile_specs=SPECS),
        *lowered_in(to_backend(program, partitioner_instance=partitioner)),
        *lowered_in(to_backend(edge_program=program, partitioner_instance=partitioner)),
    ):
        assert (lowered.processed_bytes, lowered.compile_specs) == (b"sin.default", SPECS)
    with pytest.raises(ExportError, match="'specs'"):
        to_backend("Listing", program, specs=[])


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("external", [False, True])
def test_an_emitted_program_can_be_copied(linear, duplicate, external):
    program = linear.to_executorch(ExecutorchBackendConfig(external_constants=external))
    assert duplicate(program._emitter_output.program) == program._emitter_output.program
    assert duplicate(program._emitter_output) == program._emitter_output


@pytest.mark.parametrize("duplicate", COPIES)
def test_copies_own_their_bytes(duplicate):
    tensor, store = torch.ones(2), NamedDataStore()
    before = tensor.numpy().tobytes()
    store.add_named_data("a", tensor)
    (view,) = store.buffers
    holders = [store, store.get_named_data_store_output(), DataPayload([view], {})]
    holders, cord, inline = duplicate((holders, Cord(view), schema.BackendDelegateInlineData(view)))
    tensor.zero_()
    assert [each.buffers for each in holders] == [[before]] * 3
    assert bytes(cord) == inline.data == before
    holders[0].add_named_data("b", b"more")
    assert holders[0].get_named_data_store_output().buffers == [before, b"more"]


def test_a_lowered_module_runs_alone():
    model = nn.Linear(3, 2)
    traced = torch.export.export(model, (X,))
    edge = to_edge_transform_and_lower(traced, partitioner=[XnnpackPartitioner()])
    (lowered,) = lowered_in(edge.exported_program())
    for run in (Stock(lowered.buffer()), rushlight.load(lowered.buffer(True))):
        assert_same(run(X), model(X))


def test_a_lowered_program_shows_only_the_users_inputs_and_results():
    def forward(m, x, y):
        return m.linear(x), m.total.add_(y) * 2

    program = edge_of(forward, X, X + 1, linear=nn.Linear(3, 2), total=torch.zeros(2, 3))
    lowered = to_backend("Listing", program, SPECS)
    unplanned = MemoryPlanningPass(alloc_graph_input=False)
    (plan,) = lowered.program(memory_planning=unplanned).execution_plan
    (instruction,) = plan.chains[0].instructions
    assert instruction.instr_args == schema.DelegateCall(0, [*plan.inputs, *plan.outputs])
    assert (len(plan.inputs), len(plan.outputs)) == (2, 2)
    assert plan.values[plan.inputs[0]].val.allocation_info is None
    file = ProgramFile(lowered.buffer(), "lowered.pte")
    file.verify()
    assert "linear.weight" in file.named_data
    with pytest.raises(ExportError, match="no original program"):
        LoweredBackendModule(None, "Moo", b"", []).buffer()


def test_tensor_data_is_what_would_be_written(linear, tmp_path):
    assert linear.to_executorch()._tensor_data == {}
    program = linear.to_executorch(ExecutorchBackendConfig(external_constants=True))
    program.write_tensor_data_to_file(tmp_path)
    ((tag, data),) = program._tensor_data.items()
    assert bytes(data) == (tmp_path / f"{tag}.ptd").read_bytes()


def test_skip_legalize_graph_is_accepted():
    program = edge_of(lambda x: x.sin().cos(), X)
    nodes = nodes_of(program, aten.sin.default)
    create_submodule_from_nodes(program.graph_module, nodes, "a", skip_legalize_graph=True)
    assert_same(program.graph_module(X), X.sin().cos())


def test_a_pass_can_use_proxies():
    class Negate(ExportPass):
        def call_operator(self, op, args, kwargs, meta):
            value = super().call_operator(op, args, kwargs, meta)
            assert value.proxy.node is value.node
            return ProxyValue(value.data, aten.neg.default(value.proxy))

    program = to_edge(exported(torch.sin, X)).transform([Negate()]).exported_program()
    assert targets_of(program) == [aten.sin.default, aten.neg.default]
    assert_same(program.module()(X), -X.sin())


@pytest.mark.parametrize(
    ("name", "default", "other"),
    [("enable_non_cpu_memory_planning", True, False), ("reinplace_extra_ops", None, {aten.add})],
)
def test_an_option_that_cannot_be_honoured_takes_only_its_default(name, default, other):
    assert ExecutorchBackendConfig(**{name: default}) == ExecutorchBackendConfig()
    with pytest.raises(UnsupportedError, match=name):
        ExecutorchBackendConfig(**{name: other})


def test_a_scalar_type_can_be_its_number():
    tensor = make_tensor([2], [1.5, 2], dtype=6)
    assert tensor.dtype is schema.ScalarType.FLOAT
    assert tensor.numpy().tolist() == [1.5, 2]


def test_a_finished_program_can_be_copied_until_its_weights_change():
    for _ in range(3):  # Memory that is freed twice shows only in later turns.
        module = nn.Linear(3, 2)
        program = rushlight.export(module, (X,), verify=False)
        duplicate, expected = copy.deepcopy(program), module(X).detach()
        module.weight.data.mul_(2)
        with pytest.raises(rushlight.Error, match="weight has changed"):
            copy.deepcopy(program)
        assert_same(rushlight.load(duplicate.buffer)(X), expected)
        del program, duplicate
        gc.collect()
