"""`rushlight bench`."""

from collections.abc import Sequence
from pathlib import Path
from time import perf_counter

import numpy as np

import rushlight
from rushlight.cli.calls import arguments_to_time, bind, choose_method
from rushlight.cli.printing import say_json, say_table, time_text
from rushlight.cli.progress import abandonable, loading, waiting
from rushlight.cli.timing import time_calls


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
    with loading():
        loaded = rushlight.load(model, threads=threads, data=data)
    load_seconds = perf_counter() - start

    chosen = choose_method(loaded, method)
    ports = chosen.signature.inputs
    arguments = arguments_to_time(ports, inputs, loaded.properties)
    with abandonable(), waiting("Timing"):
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
