import pytest
import torch
from exir.support import (
    Lambda,
    Stock,
    assert_runs,
    assert_same,
    exported,
    plan_of,
    values_of,
)

import rushlight
from rushlight.exir import ExecutorchBackendConfig, MemoryPlanningPass, to_edge
from rushlight.formats import schema

X = torch.tensor([1.0, 2.0, 3.0])


def start():
    return torch.tensor([5.0, -1.0, 3.0])


def add(self, x):
    return self.total.add_(x) + 0


def state_of(program, method):
    tensors = values_of(program, schema.Tensor, method)
    return [tensor for tensor in tensors if tensor.allocation_info and tensor.data_buffer_idx]


def test_a_buffer_starts_at_its_initial_value_and_has_its_name():
    module = Lambda(add, total=start())
    program = assert_runs(module, (X,), (X,), (-X,))
    (state,) = state_of(program, "forward")
    assert state.extra_tensor_info.fully_qualified_name == "total"
    assert_same(module.total, start())


def test_the_initial_value_is_the_one_at_export():
    module = Lambda(add, total=start())
    program = rushlight.export(module, (X,))
    expected = module(X)
    assert_same(Stock(program)(X), expected)


def test_write_backs_do_not_disturb_each_other():
    def shift(self, x):
        oldest = self.a.view(3, 1) * 1
        self.b.copy_(self.a)
        self.a.copy_(x)
        self.c.copy_(self.b)
        return oldest, self.a, self.b, self.c

    module = Lambda(shift, a=start(), b=start() * 2, c=start() * 3)
    program, reference = rushlight.export(module, (X,)), module
    stock = Stock(program)
    for x in (X, X * 7, X * 9):
        assert_same(stock(x), reference(x))


def test_a_copy_into_a_buffer_broadcasts_and_casts():
    def function(self, x):
        self.rows.copy_(x * 1.5, non_blocking=True)
        return self.rows.sum()

    assert_runs(Lambda(function, rows=torch.zeros(2, 3, dtype=torch.int64)), (X,))


def test_a_mutated_input_comes_ahead_of_the_results():
    program = rushlight.export(Lambda(lambda x, y: (x.add_(1) * y, y - 2)), (X.clone(), X.clone()))
    assert_same(Stock(program)(X, X), [X + 1, (X + 1) * X, X - 2])
    assert plan_of(program).outputs[0] == plan_of(program).inputs[0]


def test_methods_share_a_buffer_in_the_second_arena_whatever_they_call_it():
    total = start()
    program = rushlight.export(
        {
            "add": exported(add, X, total=total),
            "scale": exported(lambda m, x: m.sum.mul_(x) + m.own.add_(1), X, own=X * 0, sum=total),
            "read": exported(lambda m, x: m.total + x, X, total=total),
        }
    )
    (shared,) = state_of(program, "add")
    assert shared.allocation_info.memory_id == 2
    assert all(shared in state_of(program, method) for method in ("scale", "read"))

    stock = Stock(program)
    assert_same(stock(X, method="add"), start() + X)
    assert_same(stock(X, method="scale"), (start() + X) * X + 1)
    assert_same(stock(X * 0, method="read"), (start() + X) * X)
    assert_same(total, start())


def test_separate_buffers_with_one_name_and_value_are_shared_only_on_request(recwarn):
    methods = {name: exported(add, X, total=start()) for name in "ab"}
    with pytest.warns(UserWarning, match="total.*share_mutable_buffers"):
        stock = Stock(rushlight.export(methods))
    stock(X, method="a")
    assert_same(stock(X, method="b"), start() + X)

    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True)
    )
    stock = Stock(to_edge(methods).to_executorch(config))
    stock(X, method="a")
    assert_same(stock(X, method="b"), start() + 2 * X)
    assert not [each for each in recwarn if "share_mutable_buffers" in str(each.message)]


def test_different_buffers_with_one_name_stay_apart():
    stock = Stock(
        rushlight.export({"a": exported(add, X, total=start()), "b": exported(add, X, total=X * 0)})
    )
    assert_same([stock(X, method="a"), stock(X, method="b")], [start() + X, X])
