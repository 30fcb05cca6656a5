"""State, mutated inputs and ownership of memory, in our files and in ExecuTorch's."""

import copy
import gc

import numpy as np
import pytest
import torch
from executorch import exir as stock
from executorch.exir.backend.backend_api import to_backend
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from exir.support import Lambda, assert_same, exported
from torch import nn
from torch.export import Dim
from torch.export.experimental import _export_forward_backward

import rushlight
from rushlight import runtime
from rushlight.errors import InputError

X = torch.tensor([1.0, 2.0, 3.0])


def start():
    return torch.tensor([5.0, -1.0, 3.0])


def by_us(programs):
    return rushlight.load(rushlight.export(programs).buffer)


def by_us_with_delegates(programs):
    return rushlight.load(rushlight.export(programs, backend="xnnpack").buffer)


def by_stock(programs, **options):
    config = stock.ExecutorchBackendConfig(**options)
    return rushlight.load(stock.to_edge(programs).to_executorch(config).buffer)


def by_stock_with_initial_values(programs):
    return by_stock(programs, passes=[InitializedMutableBufferPass(["total"])])


def by_stock_sharing(programs):
    planning = MemoryPlanningPass(share_mutable_buffers=True)
    return by_stock(programs, memory_planning_pass=planning, emit_mutable_buffer_names=True)


def add(self, x):
    return self.total.add_(x) * 1


@pytest.mark.parametrize("build", [by_us, by_stock_with_initial_values])
def test_a_buffer_starts_at_its_initial_value_and_returns_to_it(build):
    model = build(exported(add, X, total=start()))
    for _ in range(2):
        assert_same([model(X) for _ in range(3)], [start() + X * n for n in (1, 2, 3)])
        model.reset()


def test_each_load_has_its_own_state():
    program = rushlight.export(exported(add, X, total=start())).buffer
    first, second = rushlight.load(program), rushlight.load(program)
    first(X)
    assert_same(second(X), start() + X)


@pytest.mark.parametrize(
    ("build", "initial"),
    [(by_us, start()), (by_us_with_delegates, start()), (by_stock_sharing, X * 0)],
)
def test_methods_share_one_state(build, initial):
    functions = {
        "add": add,
        "scale": lambda self, x: self.total.mul_(x).sum(),
        "read": lambda self, x: self.total + x,
    }
    total = initial.clone()
    model = build({name: exported(each, X, total=total) for name, each in functions.items()})
    for _ in range(2):
        eager = Lambda(None, total=initial.clone())
        for name in ("read", "add", "scale", "read", "add", "add", "scale", "read"):
            assert_same(model.methods[name](X), functions[name](eager, X))
        model.reset()


@pytest.mark.parametrize("build", [by_us, by_stock_with_initial_values])
def test_a_refused_call_changes_nothing(build):
    def function(self, x, position, rows):
        self.total.add_(rows.sum(0))
        x.mul_(2)
        return self.total[position] + x

    x, zero, rows = X.clone(), torch.tensor([0]), torch.ones(2, 3)
    axes = None, None, {0: Dim("n", max=4)}
    model = build(exported(function, x, zero, rows, dynamic=axes, total=start()))
    for bad in [
        (x, zero, rows.double()),
        (x, zero, torch.ones(5, 3)),
        (x, zero, torch.ones(2, 4)),
        (x, zero),
        (x, zero + 3, rows),
    ]:
        with pytest.raises(rushlight.Error):
            model(*bad)
    assert_same(x, X)
    assert_same(model(x, zero, rows), X * 2 + 7)


@pytest.mark.parametrize("build", [by_us, by_stock_with_initial_values])
def test_a_cache_that_is_filled_in_part(build):
    def function(self, rows, positions):
        self.total.index_copy_(0, positions, rows)
        return self.total.cumsum(0)

    module, n = Lambda(function, total=torch.randn(6, 3)), {0: Dim("n", max=4)}
    example = torch.ones(2, 3), torch.arange(2)
    model = build(torch.export.export(copy.deepcopy(module), example, dynamic_shapes=((n, n),)))
    for positions in ([0, 1, 2], [3], [5, 1]):
        given = torch.randn(len(positions), 3), torch.tensor(positions)
        assert_same(model(*given), module(*given))


@pytest.mark.parametrize("build", [by_us, by_stock])
def test_a_mutated_input_is_changed_in_place_and_is_not_a_result(build):
    def function(x, y):
        return x.add_(1) * y, y - 2

    y = torch.randn(2, 3)
    model = build(exported(function, torch.randn(2, 3), y))
    for view in (lambda a: a[:2, :3], lambda a: a[:3, :2].T, lambda a: a[::3, 1::2]):
        ours = torch.randn(6, 6)
        theirs, array = ours.clone(), ours.numpy().copy()
        expected = function(view(theirs), y)
        assert_same(model(view(ours), y), expected)
        model(view(array), y.numpy())
        assert_same([ours, torch.from_numpy(array)], [theirs, theirs])
    with pytest.raises(InputError, match="read-only"):
        model(np.broadcast_to(np.float32(1), (2, 3)), y)


@pytest.mark.parametrize("build", [by_us, by_stock])
def test_inputs_mutated_in_part_and_returned(build):
    def function(x, y, z):
        z[:, 1].zero_()
        x.copy_(y + z)
        return x, y * 2

    n = {0: Dim("n", min=2, max=5)}
    model = build(exported(function, *(torch.randn(3, 2) for _ in range(3)), dynamic=(n, n, n)))
    for rows in (2, 5):
        ours = [torch.randn(rows, 2) for _ in range(3)]
        theirs = copy.deepcopy(ours)
        assert_same([model(*ours), ours], [function(*theirs), theirs])


def test_the_model_owns_what_it_needs():
    table, ids = nn.Embedding(2048, 64), torch.tensor([0, 2047, 1000])
    methods = {
        "forward": torch.export.export(table, (ids,)),
        "add": exported(add, X, total=start()),
    }
    data = bytearray(rushlight.export(methods).buffer)
    model = rushlight.load(data)
    data[:] = bytes(len(data))
    gc.collect()
    data.clear()
    model.reset()
    first = model(ids)
    model(ids.flip(0))
    assert_same([first, model.methods["add"](X)], [table(ids), start() + X])


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda self, i: torch.embedding(self.table, i), (10, -1, 2**32)),
        (lambda self, i: self.table.index_select(0, i), (10, -1, 2**32)),
        (lambda self, i: self.table.gather(0, i[:, None]), (10, -1, 2**32)),
        (lambda self, i: self.table.scatter(0, i[:, None], 1.0), (10, -1, 2**32)),
        (lambda self, i: self.table[i], (10, -11, 2**32, -(2**63))),
        (lambda self, i: self.table.index_put([i], self.table[0]), (10, -11, 2**32)),
    ],
    ids=["embedding", "index_select", "gather", "scatter", "index", "index_put"],
)
def test_an_index_out_of_range_is_an_error_and_the_next_call_works(function, bad):
    module, good = Lambda(function, table=torch.randn(10, 4)), torch.tensor([9, 0])
    model = by_us(torch.export.export(module, (good,)))
    for index in bad:
        with pytest.raises(rushlight.Error, match=f"index {index} is out of range"):
            model(torch.tensor([1, index]))
        assert_same(model(good), module(good))


def test_stocks_external_weights_with_state(tmp_path):
    module = Lambda(lambda self, x: add(self, self.net(x)), net=nn.Linear(3, 3), total=X * 0)
    module.requires_grad_(False)
    config = stock.ExecutorchBackendConfig(external_constants=True)
    program = stock.to_edge(torch.export.export(module, (X,))).to_executorch(config)
    (tmp_path / "m.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(tmp_path))
    model = rushlight.load(tmp_path / "m.pte")
    assert_same([model(X), model(-X)], [module(X), module(-X)])


def test_stocks_external_mutable_weights(tmp_path):
    module = Lambda(lambda self, x: self.net(x).square().sum(), net=nn.Linear(3, 2))
    joint = _export_forward_backward(torch.export.export(module, (X[None],)))
    config = stock.ExecutorchBackendConfig(external_mutable_weights=True)
    program = stock.to_edge(joint).to_executorch(config)
    (tmp_path / "m.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(str(tmp_path))
    loss, parameters = module(X[None]), list(module.parameters())
    expected = [loss, *torch.autograd.grad(loss, parameters), *parameters]
    assert_same(rushlight.load(tmp_path / "m.pte").methods["forward"].execute([X[None]]), expected)


class Mixer(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        return PreprocessResult(b"\x03")


class MixerRunner:
    def load(self, payload, compile_specs):
        return lambda a, b, c: [a * payload[0] + b, (b - c).sum(1), a > c]


def test_a_stock_delegate_with_several_inputs_and_results_among_state():
    examples = [torch.randn(2, 3) for _ in range(3)]
    part = exported(lambda a, b, c: (a * 3 + b, (b - c).sum(1), a > c), *examples)
    lowered = to_backend("Mixer", stock.to_edge(part).exported_program(), [CompileSpec("k", b"v")])

    def function(self, x, y):
        mixed, sums, larger = self.part(x.sin().view(2, 3), self.total, y)
        self.total.add_(mixed)
        return self.part(mixed, y, y)[0] + sums[:, None], larger

    module = Lambda(function, part=lowered, total=torch.zeros(2, 3))
    runtime.register_backend("Mixer", MixerRunner())
    model = by_stock(torch.export.export(module, (torch.randn(6), examples[0])))
    for _ in range(3):
        given = torch.randn(6), torch.randn(2, 3)
        assert_same(model(*given), module(*given))


def test_a_view_that_only_a_stock_delegate_reads_is_not_taken_for_its_result():
    examples = [torch.randn(2, 3) for _ in range(3)]
    part = exported(lambda a, b, c: (a * 3 + b, (b - c).sum(1), a > c), *examples)
    lowered = to_backend("Mixer", stock.to_edge(part).exported_program(), [])

    def function(self, x):
        base = x.sin()
        mixed, sums, _ = self.part(base.cos().view(2, 3), x.view(2, 3), base.view(2, 3))
        return mixed.tanh().exp().cos() + sums[:, None] + base.view(2, 3) * base.sum()

    module, x = Lambda(function, part=lowered), torch.randn(6)
    runtime.register_backend("Mixer", MixerRunner())
    assert_same(by_stock(torch.export.export(module, (x,)))(x), module(x))
