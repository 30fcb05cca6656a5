"""The choice between the pool and the caller alone, on a made-up clock."""

import numpy as np
import pytest

from rushlight.compiler.emit.pacing import CHOOSE, LEARN
from rushlight.compiler.emit.support import compile_support
from rushlight.compiler.processors import host_target
from rushlight.compiler.support import PACE_WORDS
from rushlight.runtime.native import Library, address_of


@pytest.fixture(scope="module")
def library():
    return Library(compile_support(host_target("baseline")))


@pytest.fixture
def calls(library):
    """Makes calls that take so many microseconds each way, and gives what each one took."""
    pace, now = np.zeros(PACE_WORDS, np.int64), 10**9
    choose, learn = library.function(CHOOSE, 3), library.function(LEARN, 2)

    def run(count, together, alone, gap=1, shapes=0):
        nonlocal now
        taken = []
        for _ in range(count):
            now += gap * 1000
            taken.append(alone if choose(address_of(pace), now, shapes) else together)
            now += taken[-1] * 1000
            learn(address_of(pace), now)
        return np.array(taken)

    return run


@pytest.mark.parametrize(("together", "alone"), [(18, 15), (10, 20), (100, 750), (150, 20), (5, 4)])
def test_the_quicker_way_is_found_and_trials_cost_little(calls, together, alone):
    calls(3000, together, alone)
    assert calls(5000, together, alone).mean() < 1.03 * min(together, alone)


def test_an_unlucky_trial_is_soon_repeated(calls):
    calls(100, 2000, 50)  # as when the worker's core is taken
    assert calls(1000, 30, 50)[500:].mean() < 32


def test_a_long_call_is_never_tried_alone(calls):
    assert set(calls(2000, 300, 500)) == {300}


def test_calls_after_a_pause_have_their_own_choice(calls):
    bursts = [(calls(1, 28, 24, gap=1000), calls(5, 13, 18)) for _ in range(1000)]
    late, prompt = (np.mean(each[200:]) for each in zip(*bursts, strict=True))
    assert late < 24.5 and prompt < 13.5


def test_a_change_of_shape_or_of_load_is_followed(calls):
    assert calls(500, 18, 15)[-1] == 15
    assert set(calls(20, 5000, 9000, shapes=7)) == {5000}
    calls(500, 18, 15)
    assert calls(3000, 9, 15)[1000:].mean() < 9.5
