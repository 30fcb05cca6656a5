"""What is measured, each in a process that holds one engine and NumPy."""

import time

import numpy as np

from benchmarks.engines import ENGINES, Call


def _bind(engine: str, path: str, threads: int, example: str) -> tuple[Call, np.ndarray]:
    with np.load(example) as arrays:
        *inputs, expected = arrays.values()
    return ENGINES[engine].bind(path, threads, inputs), expected


def relative_error(result: object, expected: np.ndarray) -> float:
    """The largest difference as a share of the largest output; infinite if none can be taken."""
    answer = np.asarray(result)
    if answer.shape != expected.shape or not np.isfinite(answer).all():
        return float("inf")
    return float(np.abs(answer - expected).max() / np.abs(expected).max())


def latency(engine: str, path: str, threads: int, example: str, seconds: float) -> dict[str, float]:
    from rushlight.cli.timing import time_calls

    call, expected = _bind(engine, path, threads, example)
    first_error = relative_error(call(), expected)
    median = float(np.median(time_calls(call, seconds)))
    return {"seconds": median, "error": max(first_error, relative_error(call(), expected))}


def first_result(engine: str, path: str, threads: int, example: str) -> dict[str, float]:
    call, expected = _bind(engine, path, threads, example)
    result = call()
    return {"clock": time.time(), "error": relative_error(result, expected)}


def hardware_limits(paths: dict[str, str], threads: int) -> dict[str, float]:
    """Each model's least possible time: the longer of its arithmetic and reading its weights."""
    import rushlight
    from rushlight.runtime.limits import Limits

    limits = Limits(threads)
    seconds = {}
    for model, path in paths.items():
        method = rushlight.load(path, threads=threads).methods["forward"]
        arithmetic = method.multiply_adds / limits.multiply_adds_per_second()
        reading = method.weight_bytes / limits.bytes_per_second(method.weight_bytes)
        seconds[model] = max(arithmetic, reading)
    return seconds
