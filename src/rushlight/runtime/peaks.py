"""Measures what this machine can do at best, to judge a model's time against."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rushlight.compiler.emit.probes import (
    READING,
    compile_probes,
    multiply_adds_per_round,
)
from rushlight.compiler.processors import host_target
from rushlight.compiler.target import Target
from rushlight.runtime.native import Library, address_of, allocate
from rushlight.runtime.processors import usable_cores

_SECONDS = 0.08
_FEWEST_TRIALS = 5
_ROUNDS = 200_000
_BYTES_PER_TRIAL = 1 << 24
_PAGE = 4096


class Peaks:
    """Each rate is for all the threads together, and is measured when it is first asked for."""

    def __init__(self, threads: int, target: Target | None = None) -> None:
        self._threads, self._target = min(threads, usable_cores()), target or host_target()
        self._library = Library(compile_probes(self._target))
        self._arithmetic: dict[str, float] = {}
        self._reading: dict[int, float] = {}

    def multiply_adds_per_second(self, arithmetic: str = "float32") -> float:
        """In "float32", or in the integer instruction that takes "int8" or "int4" weights."""
        if arithmetic not in self._arithmetic:
            multiply = self._library.function(arithmetic, 1)
            count = _ROUNDS * multiply_adds_per_round(self._target, arithmetic)
            self._arithmetic[arithmetic] = count * self._runs_per_second(
                lambda thread: multiply(_ROUNDS)
            )
        return self._arithmetic[arithmetic]

    def bytes_per_second(self, working_set: int) -> float:
        """How fast so many bytes can be read again and again."""
        share = max(working_set // self._threads // _PAGE, 1) * _PAGE
        if share not in self._reading:
            shares = [allocate(share, "measuring") for _ in range(self._threads)]
            for each in shares:
                each.view(np.float32)[:] = 1
            read, rounds = self._library.function(READING, 3), max(_BYTES_PER_TRIAL // share, 1)
            runs = self._runs_per_second(lambda n: read(address_of(shares[n]), share, rounds))
            self._reading[share] = share * rounds * runs
        return self._reading[share]

    def _runs_per_second(self, run: Callable[[int], object]) -> float:
        """Trials are short, so that most escape whatever else the machine is doing."""
        deadline = time.perf_counter() + _SECONDS

        def rate(thread: int) -> float:
            times: list[float] = []
            while (start := time.perf_counter()) < deadline or len(times) < _FEWEST_TRIALS:
                run(thread)
                times.append(time.perf_counter() - start)
            return 1 / float(np.percentile(times, 25))

        with ThreadPoolExecutor(self._threads) as executor:
            return sum(executor.map(rate, range(self._threads)))
