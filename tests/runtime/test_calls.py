"""The short interface: what a model takes, what it gives, and how it refuses."""

import collections
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracle import assert_matches, check, exported
from torch import nn
from torch.export import Dim

import rushlight
from rushlight.errors import ExecutionError, FileError, FormatError, InputError, UnsupportedError
from rushlight.runtime import make_tensor


class Pair(nn.Module):
    def forward(self, image, offsets, scale=2):
        return {"sum": image * scale + offsets, "parts": (image[:, 0], [offsets.sum()])}


@pytest.fixture(scope="module")
def pair():
    rows = Dim("rows", min=2, max=6)
    inputs = torch.ones(3, 4), torch.ones(3, 1), 2
    return rushlight.load(exported(Pair(), *inputs, dynamic=({0: rows}, {0: rows}, None)))


IMAGE, OFFSETS = np.arange(20, dtype="f4").reshape(5, 4), np.arange(5, dtype="f4")[:, None]


def unaligned(array):
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize(
    "form",
    [
        np.asfortranarray,
        unaligned,
        OnlyDLPack,
        lambda a: make_tensor(a.shape, a),
        lambda a: a.astype(">f4"),
        lambda a: np.broadcast_to(a, a.shape),
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.repeat(a, 2, 1)[:, ::2],
    ],
)
def test_any_form_of_an_array_gives_the_same_result(pair, form):
    result = pair(form(IMAGE), OFFSETS)["sum"]
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, IMAGE * 2 + OFFSETS)


def test_results_have_the_modules_structure_and_the_inputs_kind(pair):
    inputs = torch.from_numpy(IMAGE), torch.from_numpy(OFFSETS)
    result = pair(offsets=inputs[1], image=inputs[0], scale=2)
    assert list(result) == ["sum", "parts"]
    assert type(result["parts"]) is tuple and type(result["parts"][1]) is list
    assert isinstance(result["sum"], torch.Tensor)
    assert_matches(result, Pair()(*inputs))


def test_named_tuples_keep_their_fields():
    both = collections.namedtuple("Both", "shifted largest")
    model = rushlight.load(exported(lambda x: both(x + 1, x.max(0)), torch.ones(3)))
    result = model(np.array([1, 5, 2], "f4"))
    assert result.shifted.tolist() == [2, 6, 3]
    assert (result.largest.values, result.largest.indices) == result[1] == (5, 1)
    assert pickle.loads(pickle.dumps(result))[1] == (5, 1)


def test_a_later_call_never_overwrites_a_result(pair):
    first = pair(IMAGE, OFFSETS)["sum"]
    pair(-IMAGE, OFFSETS)
    np.testing.assert_array_equal(first, IMAGE * 2 + OFFSETS)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((IMAGE.astype("f8"), OFFSETS), {}, "'image' must be float32, but is float64"),
        ((IMAGE[:, :3], OFFSETS), {}, r"'image' must have the shape \[2..6, 4\], but has \[5, 3\]"),
        ((IMAGE[0], OFFSETS), {}, r"'image' must have the shape .* but has \[4\]"),
        ((IMAGE[:1], OFFSETS[:1]), {}, "'image' has size 1 on axis 0, but must be from 2 to 6"),
        ((IMAGE, OFFSETS[:4]), {}, "'offsets' has size 4 on axis 0, but must be 5"),
        ((IMAGE, "text"), {}, "'offsets' must be a tensor, not str"),
        ((IMAGE, OFFSETS, 3), {}, "'scale' was fixed to 2 at export, but is 3"),
        ((IMAGE,), {}, "'offsets' is missing"),
        ((IMAGE, OFFSETS), {"image": IMAGE}, "'image' is repeated"),
        ((IMAGE, OFFSETS), {"other": 1}, "'other' is unknown"),
        ((IMAGE, OFFSETS, 2, 2), {}, "was given 4 arguments"),
    ],
)
def test_a_wrong_input_is_named_and_the_model_stays_usable(pair, args, kwargs, message):
    with pytest.raises(InputError, match=message):
        pair(*args, **kwargs)
    assert pair(IMAGE, OFFSETS)["sum"].shape == (5, 4)


def test_a_python_number_serves_for_a_scalar_tensor():
    model = check(torch.mul, torch.tensor(2.0), torch.tensor(3))
    assert model(1.5, 4) == 6
    with pytest.raises(InputError, match=r"must be int64, but is 4\.5"):
        model(1.5, 4.5)


def test_a_failure_inside_names_the_layer():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(10, 4)

        def forward(self, ids, divisor):
            return self.table(ids), ids // divisor

    ids, one = torch.tensor([1, 9]), torch.tensor(1)
    model = check(Words(), ids, one)
    with pytest.raises(ExecutionError, match=r"embedding.* in table: index 10 is out of range"):
        model(ids + 1, one)
    with pytest.raises(ExecutionError, match="integer division by zero"):
        model(ids, one - 1)
    assert model(ids, one)[1].tolist() == [1, 9]


def test_a_bad_file_is_named(tmp_path):
    program, path = exported(nn.Linear(8, 8), torch.ones(8)), tmp_path / "model.pte"
    with pytest.raises(FileError, match=r"model\.pte: No such file"):
        rushlight.load(path)
    for length in (3, 40, len(program) // 2, len(program) - 1):
        path.write_bytes(program[:length])
        with pytest.raises(FormatError, match=r"model\.pte is truncated"):
            rushlight.load(path)
    with pytest.raises(UnsupportedError, match=r"aten::xddmm\.out \(in the top-level module\)"):
        rushlight.load(program.replace(b"aten::addmm", b"aten::xddmm"))
    with pytest.raises(InputError, match="threads must be a whole number"):
        rushlight.load(program, threads=0)
    with pytest.raises(InputError, match="not 'z80'"):
        rushlight.load(program, target="z80")


@pytest.fixture(scope="module")
def wide():
    net = nn.Sequential(nn.Linear(96, 200), nn.GELU(), nn.LayerNorm(200), nn.Linear(200, 50))
    x = torch.randn(60, 96)
    return exported(net, x), x.numpy(), net(x).detach()


def test_the_thread_count_never_changes_an_answer(wide):
    program, x, expected = wide
    results = [rushlight.load(program, threads=count)(x) for count in (1, 2, 7)]
    assert_matches(results[0], expected)
    assert all(np.array_equal(result, results[0]) for result in results)


def test_many_threads_share_models_and_the_pool(wide):
    program, x, _ = wide
    models = [rushlight.load(program, threads=count) for count in (2, 3)]
    expected = [models[0](x * n) for n in range(4)]

    def right(n):
        return all(np.array_equal(models[n % 2](x * n), expected[n]) for _ in range(200))

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(right, range(4)))


FORKING = """
import os, sys, threading
import numpy as np, rushlight
model, x = rushlight.load(sys.argv[1], threads=2), np.ones((60, 96), "f4")
expected = model(x)
threading.Thread(target=lambda: [model(x) for _ in range(2000)], daemon=True).start()
for _ in range(20):
    if (child := os.fork()) == 0:
        os._exit(0 if (model(x) == expected).all() and threading.active_count() == 2 else 1)
    assert os.waitpid(child, 0)[1] == 0
assert "torch" not in sys.modules
"""


def test_a_forked_child_calls_the_model_on_threads_of_its_own(wide, tmp_path):
    (tmp_path / "model.pte").write_bytes(wide[0])
    subprocess.run([sys.executable, "-c", FORKING, tmp_path / "model.pte"], check=True, timeout=120)


def test_a_model_outlives_its_file(wide, tmp_path):
    program, x, expected = wide
    (path := tmp_path / "model.pte").write_bytes(program)
    model = rushlight.load(path)
    os.truncate(path, 0)
    assert_matches(model(x), expected)


def test_containers_go_by_keyword_and_a_missing_method_is_named():
    class Nested(nn.Module):
        def forward(self, pair, table):
            return pair[0] - pair[1] * table["k"]

    a, b, c = torch.randn(3, 2).clone().unbind()
    model = check(Nested(), [a.clone(), b.clone()], {"k": c.clone()})
    assert_matches(model(table={"k": c}, pair=[a, b]), a - b * c)
    with pytest.raises(InputError, match=r"no method 'encode'.*'forward'"):
        model.methods["encode"]


def test_an_input_that_is_changed_cannot_also_be_another_input():
    model, x = check(lambda a, b: a.add_(1) + b, torch.ones(2), torch.ones(2)), torch.ones(4)
    with pytest.raises(InputError, match="cannot share memory"):
        model(x[:2], x[1:3])
    assert model(x[::2], x[1::2]).tolist() == [3, 3]


def test_a_huge_bound_costs_only_what_a_call_uses():
    rows = {0: Dim("rows", max=2**31 - 1)}
    check(
        lambda x: x.sin() @ x[:2].T + 1,
        torch.ones(3, 8),
        dynamic=[{0: Dim.DYNAMIC(min=3, max=2**31 - 1)}],
    )
    check(lambda x: x + 1, torch.ones(3, 8), dynamic=[rows], also=[(torch.ones(5, 8),)])


def test_a_branch_that_is_not_taken_cannot_fail():
    class Branch(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.index = nn.Buffer(torch.ones(3)), nn.Buffer(torch.tensor([7]))

        def forward(self, x):
            branches = (lambda x: x + 1), (lambda x: x + self.table[self.index])
            return torch.cond(x.sum() > 0, *branches, (x,))

    model = rushlight.load(exported(Branch(), torch.ones(2)))
    assert model(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(ExecutionError, match="index 7 is out of range"):
        model(-torch.ones(2))


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.requires_grad_(),
        lambda x: x.T.contiguous().T,
        lambda x: nn.Parameter(x),
        lambda x: torch._neg_view(-x),
    ],
)
def test_any_form_of_a_tensor_gives_a_tensor(doubler, form):
    x = torch.arange(12.0).reshape(3, 4)
    result = doubler(form(x.clone()))
    assert type(result) is torch.Tensor and torch.equal(result, 2 * x)
    with pytest.raises(rushlight.Error, match="must be float32"):
        doubler(form(x.double()))


@pytest.fixture(scope="module")
def doubler():
    return rushlight.load(exported(lambda x: 2 * x, torch.ones(3, 4)))


def test_a_model_takes_no_more_threads_than_can_run(tmp_path):
    (tmp_path / "model.pte").write_bytes(exported(lambda x: 2 * x, torch.ones(3, 4)))
    code = """import os, rushlight, threading
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(rushlight.load("model.pte", threads=8).threads, threading.active_count())"""
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).split() == [b"1"] * 2
