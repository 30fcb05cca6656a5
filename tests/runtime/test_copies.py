"""Clones and pickles of a model."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from distributed import Client
from oracle import assert_matches, exported
from torch import nn

import rushlight
from rushlight import llm
from rushlight.compiler.processors import TARGETS, host_target
from rushlight.errors import FileError, LimitError
from rushlight.runtime import Runtime, register_operator

X = torch.linspace(-1, 1, 1100)[None]
STORED = Path(__file__).parents[1] / "files" / "stored"


class Running(nn.Module):
    """Its file is large enough to be mapped. One state starts as ones, and ends as zeros."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1100, 1100)
        self.register_buffer("total", torch.zeros(1, 1100))
        self.register_buffer("fresh", torch.ones(50_000))

    def forward(self, x):
        self.total += self.linear(x)
        result = self.total + self.fresh[-1100:]
        self.fresh.zero_()
        return result


@pytest.fixture(scope="module")
def module():
    return Running().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def program(module):
    return rushlight.export(module, (X,), verify=False)


@pytest.fixture
def eager(module):
    return copy.deepcopy(module)


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("copied", [rushlight.runtime.Model.clone, copy.deepcopy, pickled])
def test_a_copy_starts_from_the_state_and_then_has_its_own(copied, program, module, eager):
    model = rushlight.load(program.buffer)
    assert_matches(model(X), eager(X))
    other, other_eager = copied(copied(model)), copy.deepcopy(eager)
    for _ in range(2):
        assert_matches(other(-X), other_eager(-X))
    assert_matches(model(X), eager(X))
    other.reset()
    assert_matches(other(X), copy.deepcopy(module)(X))
    assert_matches(model(X), eager(X))


def test_clones_hold_the_weights_once_and_outlive_their_model(program, eager):
    model, process = rushlight.load(program.buffer), psutil.Process()
    before = process.memory_info().rss
    clones = [model.clone() for _ in range(20)]
    del model
    expected = eager(X)
    for clone in clones:
        assert_matches(clone(X), expected)
    assert process.memory_info().rss - before < 3 * len(program.buffer)


@torch.library.custom_op("copies_test::meet", mutates_args=())
def meet(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


meet.register_fake(torch.empty_like)


def test_clones_are_in_their_calls_at_the_same_time():
    def work(x):
        kept = x.cumsum(1)
        return meet(kept.flip(1)) + kept

    barrier = threading.Barrier(2, timeout=60)
    register_operator("copies_test::meet", lambda x: (barrier.wait(), x)[1])
    model = rushlight.load(exported(work, X))
    clone = model.clone()
    with ThreadPoolExecutor(2) as pool:
        results = pool.submit(model, X), pool.submit(clone, X.cos())
    assert_matches([each.result() for each in results], [work(X), work(X.cos())])


def test_a_pickle_needs_neither_of_its_files(program, eager, tmp_path):
    program.save(tmp_path / "model.pte", external_weights=True)
    model = rushlight.load(tmp_path / "model.pte")
    for path in tmp_path.iterdir():
        path.unlink()
    assert_matches(pickled(model)(X), eager(X))


def test_a_pickle_does_not_follow_the_callers_buffer(program, eager):
    model = rushlight.load(buffer := bytearray(program.buffer))
    buffer.clear()
    assert_matches(pickled(model)(X), eager(X))


@pytest.mark.skipif(rushlight.system.IS_WINDOWS, reason="it reads the file, and does not map it")
def test_a_file_that_was_written_in_place_is_not_pickled(program, eager, tmp_path):
    program.save(path := tmp_path / "model.pte")
    model = rushlight.load(path)
    path.rename(tmp_path / "moved.pte").write_bytes(bytes(len(program.buffer)))
    with pytest.raises(FileError, match="has changed since it was opened"):
        pickle.dumps(model)
    assert_matches(model.clone()(X), eager(X))


def test_methods_that_are_pickled_together_share_their_state(program, eager):
    model = rushlight.load(program.buffer)
    model, method = pickled((model, model.methods["forward"]))
    assert_matches([model(X), method(X)], [eager(X), eager(X)])


def test_a_staged_method_pickles(program, eager):
    method = pickled(Runtime.get().load_program(program.buffer).load_method("forward"))
    assert method.metadata.num_inputs() == 1
    assert_matches(method.execute([X]), eager(X))


def test_a_worker_compiles_for_its_own_processor(program, module, monkeypatch):
    best = host_target().name
    pickles = [pickle.dumps(rushlight.load(program.buffer, target=each)) for each in (None, best)]
    assert pickled(rushlight.load(program.buffer, target="baseline")).target == "baseline"
    monkeypatch.setattr("rushlight.compiler.processors.TARGETS", {"baseline": TARGETS["baseline"]})
    monkeypatch.setattr("rushlight.runtime.processors.usable_cores", lambda: 3)
    for model in map(pickle.loads, pickles):
        assert (model.target, model.threads) == ("baseline", 3)
        assert_matches(model(X), copy.deepcopy(module)(X))


def test_a_pickle_keeps_its_limits(program, monkeypatch):
    model = rushlight.load(program.buffer)
    monkeypatch.setenv("RUSHLIGHT_LIMITS", "memory=1000")
    with pytest.raises(LimitError):
        rushlight.load(program.buffer)
    assert pickled(model).properties == model.properties


def test_a_model_maps_over_processes_and_a_dask_cluster():
    model, answers = rushlight.load(STORED / "external.pte"), np.load(STORED / "answers.npz")
    pictures = [answers["picture"], answers["picture"][::-1].copy()]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(model, pictures))
    with Client(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as client:
        results += client.gather(client.map(model, pictures))
    np.testing.assert_allclose(results, [answers["scores"], answers["scores"][::-1]] * 2, atol=1e-5)


def weights_of(model):
    return model.methods["forward"]._executable.weights


def packs_once(data):
    return weights_of(pickle.loads(data)) is weights_of(pickle.loads(data))


@pytest.mark.skipif(not rushlight.system.IS_LINUX, reason="it forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_worker_keeps_its_weights_and_reports_a_missing_operator(program, monkeypatch):
    register_operator("copies_test::meet", lambda x: x)
    data, custom = pickle.dumps(rushlight.load(program.buffer)), rushlight.load(exported(meet, X))
    assert not packs_once(data)
    monkeypatch.setattr("rushlight.runtime.callbacks._operators", {})
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(packs_once, [data]).get(60)
        with pytest.raises(rushlight.Error, match="custom operator that is not registered"):
            pool.apply_async(custom, [X.numpy()]).get(60)


def test_a_pickled_staged_method_reports_a_missing_operator_when_it_runs(monkeypatch):
    """An error while it is unpickled would leave a `multiprocessing.Pool` waiting for ever."""
    register_operator("copies_test::meet", lambda x: x)
    method = Runtime.get().load_program(exported(meet, X)).load_method("forward")
    monkeypatch.setattr("rushlight.runtime.callbacks._operators", {})
    other = pickled(method)
    with pytest.raises(rushlight.Error, match="custom operator that is not registered"):
        other.execute([X])


@pytest.mark.parametrize("copied", [llm.Session.clone, pickled])
def test_a_copy_of_a_session_keeps_the_cache_and_then_has_its_own(copied):
    session, answers = llm.load(STORED / "language.pte"), np.load(STORED / "language.npz")
    ids = answers["ids"].tolist()
    session.logits(ids)
    other = copied(session)
    session.logits(ids[::-1])
    list(reply := other.generate(ids, max_tokens=len(answers["following"])))
    assert (reply.tokens, reply.cached_tokens) == (answers["following"].tolist(), len(ids) - 1)
