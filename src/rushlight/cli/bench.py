"""`rushlight bench`."""

from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import rushlight
from rushlight.cli.calls import bind, choose_method, read_arguments
from rushlight.cli.printing import say_json, say_table, time_text
from rushlight.cli.timing import time_calls
from rushlight.compiler.artifact import Port
from rushlight.formats.scalar_types import dtype_named


def bench(
    model: Path,
    inputs: Sequence[Path],
    seconds: float,
    method: str | None,
    threads: int | None,
    data: Sequence[Path],
    as_json: bool,
) -> None:
    start = perf_counter()
    loaded = rushlight.load(model, threads=threads, data=list(data) or None)
    load_seconds = perf_counter() - start

    chosen = choose_method(loaded, method)
    ports = chosen.signature.inputs
    if inputs:
        arguments = read_arguments(ports, inputs, loaded.properties)
    else:
        arguments = [_made_up(port) for port in ports]
    durations = time_calls(bind(chosen, arguments), seconds)
    fastest, median, slow = np.percentile(durations, [0, 50, 90]).tolist()
    times = {"median": median, "fastest": fastest, "p90": slow, "load": load_seconds}
    # The count of multiply-adds holds at the largest shapes only.
    is_largest = all(
        port.dtype is None or np.shape(argument) == tuple(port.shape)
        for port, argument in zip(ports, arguments, strict=True)
    )
    flops = 2 * chosen.multiply_adds / median if is_largest else None

    setting = {"target": loaded.target, "threads": loaded.threads, "calls": len(durations)}
    if as_json:
        say_json({"method": chosen.name, **setting, "seconds": times, "flops": flops})
    else:
        rows = [(name, time_text(value)) for name, value in times.items()]
        rate = [("arithmetic", f"{flops / 1e9:.1f} GFLOP/s")] if flops else []
        say_table(f"{model}: {chosen.name}", [*rows, *rate, *setting.items()])


def _made_up(port: Port) -> Any:
    """Floats are random. Integers are zero, the one index that every table has."""
    if port.dtype is None:
        return port.value
    dtype = dtype_named(port.dtype)
    if "float" in port.dtype:
        return np.random.default_rng(0).random(port.shape, np.float32).astype(dtype)
    return np.zeros(port.shape, dtype)
