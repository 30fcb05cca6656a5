"""Ctrl-C, and other signals, in the middle of a call."""

import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from oracle import assert_matches, exported
from torch import nn
from torch.export import Dim

import rushlight
from rushlight.compiler.emit import interrupts
from rushlight.runtime import register_operator
from rushlight.runtime.model import load_uncached


@torch.library.custom_op("interrupts_test::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


same.register_fake(torch.empty_like)
register_operator("interrupts_test::same", lambda x: x)


def looping(x, step=torch.sin):
    trips = torch.full((), x.shape[0]) ** 2
    start = torch.zeros((), dtype=torch.int64), x[:4].clone()
    return torch.while_loop(lambda n, _: n < trips, lambda n, y: (n + 1, step(y)), start)[1]


def many_kernels(x):
    y = mixing = (x[:, None] * x).sin().softmax(1)
    for _ in range(40):
        y = y @ mixing
    return y[0]


# Each with a size at which it takes seconds or more.
LONG = {
    "a loop of small kernels": (looping, 30_000),
    "a loop with a custom operator": (lambda x: looping(x, lambda y: same(y.sin())), 3_000),
    "many kernels": (many_kernels, 2_000),
    "one kernel of many tasks": (lambda x: (x[:, None] - x).sin().amax(1), 200_000),
    "one task": (lambda x: (x[:, None] - x).sin().amax(), 200_000),
    "a sort": (lambda x: (x[:, None] - x).sin().flatten().sort()[0][:2], 4_000),
}


class Stateful(nn.Module):
    """Changes its input, updates a cache in place, and replaces a count."""

    def __init__(self, work):
        super().__init__()
        self.work = work
        self.register_buffer("cache", torch.zeros(8))
        self.register_buffer("calls", torch.zeros(1, dtype=torch.int64))

    def forward(self, x):
        self.cache.index_put_((self.calls,), x[1:2])
        self.calls.add_(1)
        return self.work(x.add_(1) + self.cache.sum()), self.cache + 0


def program(work, size):
    return exported(Stateful(work), torch.rand(5), dynamic=[{0: Dim("n", min=4, max=size)}])


def loaded(work, size, threads):
    return rushlight.load(program(work, size), threads, limits=rushlight.Limits(loop_trips=10**9))


@contextmanager
def signalled(handler, interval=0):
    """The timer counts this process's own work, so a busy machine does not matter."""
    before = signal.signal(signal.SIGVTALRM, handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.03, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize("name", LONG)
def test_ctrl_c_stops_a_call_and_changes_nothing(name):
    work, size = LONG[name]
    data, limits = program(work, size), rushlight.Limits(loop_trips=10**9)
    for threads in (1, 3):
        model, eager = rushlight.load(data, threads, limits=limits), Stateful(work)
        for _ in range(2):
            large, small = torch.rand(size), torch.rand(6)
            given = large.clone()
            with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler):
                model(given)
            assert given.equal(large)
            assert_matches(model(small.clone()), eager(small), 1e-4)


def test_a_handler_that_returns_leaves_the_answer_right():
    model = loaded(lambda x: looping(x, lambda y: y * 0.5 + 1), 30_000, 2)
    size, runs = 1_000, []
    while len(runs) < 4:  # Signals that waited for the end of the call would count as one.
        size, x = size * 3 // 2, torch.rand(size)
        runs.clear()
        model.reset()
        with signalled(lambda *_: runs.append(None), 0.01):
            result, cache = model(x.clone())
        assert result.tolist() == [2] * 4 and cache[0] == x[1]


def test_a_handlers_own_error_arrives_as_it_is():
    def time_out(*_):
        raise TimeoutError("too slow")

    model = loaded(looping, 30_000, 1)
    with pytest.raises(TimeoutError, match="too slow"), signalled(time_out):
        model(torch.rand(30_000))


def test_a_call_on_another_thread_goes_on():
    def sums(x):
        return (x[:, None] > x).sum(1)

    x, results = np.arange(50_000, dtype="f4"), []
    lengths = [{0: Dim("n", min=4, max=len(x))}]
    other = rushlight.load(exported(sums, torch.rand(5), dynamic=lengths), 2)
    model = loaded(*LONG["one kernel of many tasks"], 2)
    thread = threading.Thread(target=lambda: results.append(other(x)))
    with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler):
        thread.start()
        model(torch.rand(200_000))
    thread.join()
    assert (results[0] == x).all()


@pytest.mark.parametrize("threads", [1, 3])
def test_slices_and_polling_kernels_compute_the_same(monkeypatch, threads):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(
                nn.Conv2d(3, 32, 3, padding=1),
                nn.ReLU(),
                nn.Conv2d(32, 32, 3, groups=32),
                nn.Conv2d(32, 32, 3),
            )

        def forward(self, x):
            y = self.layers(x).flatten(2).mT[None]
            y = nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)
            return y.softmax(-1).cumsum(2), y.sort()[0], y.mean()

    for name, value in {"WORTH_POLLING": 0, "LONG_TASK": 1, "_SLICE": 9000}.items():
        monkeypatch.setattr(interrupts, name, value)
    monkeypatch.setattr("rushlight.compiler.emit.hosted.WORTH_POLLING", 0)
    monkeypatch.setattr(interrupts, "_ITERATIONS_BETWEEN_POLLS", 3)
    net, x = Net(), torch.randn(1, 3, 17, 15)
    assert_matches(load_uncached(exported(net, x), threads)(x), net(x), 1e-4)
