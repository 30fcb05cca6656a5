"""Measures what this machine can do at best, to judge a model's time against."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from rushlight.compiler.emit.probes import ARITHMETIC, READING, compile_probes, flops_per_round
from rushlight.compiler.target import host_target
from rushlight.runtime.native import Library, address_of, allocate

_TRIALS = 5
_ROUNDS = 10_000_000
_BYTES_PER_TRIAL = 1 << 30


class Limits(NamedTuple):
    flops: float
    """float32 operations a second, counting a multiply-add as two."""
    bytes_per_second: Callable[[int], float]
    """How fast a working set of so many bytes can be read again and again."""


def _best_seconds(threads: int, run: Callable[[int], object]) -> float:
    times = []
    with ThreadPoolExecutor(threads) as executor:
        for _ in range(_TRIALS):
            start = time.perf_counter()
            list(executor.map(run, range(threads)))
            times.append(time.perf_counter() - start)
    return min(times)


def measure_limits(threads: int) -> Limits:
    target = host_target()
    library = Library([compile_probes(target)], (ARITHMETIC, READING))

    def bytes_per_second(working_set: int) -> float:
        share = max(working_set // threads // 4096, 1) * 4096
        shares = [allocate(share, "measuring") for _ in range(threads)]
        for each in shares:
            each.view(np.float32)[:] = 1
        read, rounds = library.function(READING, 3), max(_BYTES_PER_TRIAL // share, 1)
        seconds = _best_seconds(threads, lambda n: read(address_of(shares[n]), share, rounds))
        return threads * share * rounds / seconds

    multiply = library.function(ARITHMETIC, 1)
    seconds = _best_seconds(threads, lambda n: multiply(_ROUNDS))
    return Limits(threads * _ROUNDS * flops_per_round(target) / seconds, bytes_per_second)
