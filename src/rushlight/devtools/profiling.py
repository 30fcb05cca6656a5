"""Times each kernel of a traced method, and holds it against the machine's limits."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from rushlight.compiler.artifact import Mark
from rushlight.runtime import Method
from rushlight.runtime.peaks import Peaks

_FEWEST_CALLS = 3
_MOST_MARKS = 1 << 20
_TOP_LEVEL = "the top-level module"


class Launch(NamedTuple):
    """One run of a kernel, a delegate or a custom operator."""

    kernel: str
    operator: str
    module: str
    seconds: float
    multiply_adds: int
    bytes: int
    compute_seconds: float
    """The least time that its multiply-adds could take."""
    bandwidth_seconds: float
    """The least time that reading and writing its tensors could take."""


class Total(NamedTuple):
    name: str
    launches: int
    seconds: float
    multiply_adds: int
    bytes: int
    limit: str | None
    """Which limit holds for most of the least time: "compute" or "bandwidth"."""
    share_of_limit: float | None


def profile(
    method: Method, call: Callable[[], object], peaks: Peaks, seconds: float
) -> list[Launch]:
    """The launches of one call in order, each with its median time."""
    assert method.trace is not None
    runs = _record(method, call, seconds)
    # State can change the path through a method, and only calls on one path can be compared.
    marks = np.stack([r for r in runs if np.array_equal(r[:, Mark.SPAN], runs[-1][:, Mark.SPAN])])
    clock = marks[..., Mark.NANOSECONDS]
    durations = np.median(np.diff(clock), axis=0) / 1e9
    launches = []
    for mark, duration in zip(marks[-1, 1:].tolist(), durations.tolist(), strict=True):
        span, multiply_adds, moved = mark[Mark.SPAN], mark[Mark.MULTIPLY_ADDS], mark[Mark.BYTES]
        kernel, origin = method.trace.spans[span]
        operator, _, module = origin.partition(" in ")
        compute = multiply_adds and multiply_adds / peaks.multiply_adds_per_second(
            arithmetic_of(kernel)
        )
        # All the other weights are read before these come round again. Activations are fresh.
        weights = min(method.trace.weight_bytes[span], moved)
        bandwidth = _reading(peaks, weights, method.weight_bytes)
        bandwidth += _reading(peaks, moved - weights, moved - weights)
        place = "" if module == _TOP_LEVEL else module
        work = multiply_adds, moved, compute, bandwidth
        launches.append(Launch(kernel, operator, place, duration, *work))
    return launches


def arithmetic_of(kernel: str) -> str:
    """A fused kernel, named "a+b+c", counts as its first integer matmul if it has one."""
    found = re.search(r"(?:^|\+)(int[48])_", kernel)
    return found[1] if found else "float32"


def _reading(peaks: Peaks, count: int, working_set: int) -> float:
    """Working sets are rounded down to powers of two, so that few need measuring."""
    return count and count / peaks.bytes_per_second(1 << max(working_set, 1).bit_length() - 1)


def _record(method: Method, call: Callable[[], object], seconds: float) -> list[np.ndarray]:
    """The marks of each call, after one that warms the caches."""
    assert method.trace is not None
    call()
    runs: list[np.ndarray] = []
    room, kept, deadline = 2 * len(method.trace.spans), 0, perf_counter() + seconds
    while len(runs) < _FEWEST_CALLS or (perf_counter() < deadline and kept < _MOST_MARKS):
        marks = np.full((room, len(Mark)), -1, np.int64)
        with method.recording(marks):
            call()
        count = int(np.count_nonzero(marks[:, Mark.SPAN] >= 0))
        if count == room:  # a loop launches its kernels many times
            room *= 4
        else:
            runs.append(marks[:count].copy())
            kept += count
    return runs


def total(name: str, launches: Sequence[Launch]) -> Total:
    seconds = sum(each.seconds for each in launches)
    least = {"compute": 0.0, "bandwidth": 0.0}
    for each in launches:
        limit = "compute" if each.compute_seconds > each.bandwidth_seconds else "bandwidth"
        least[limit] += max(each.compute_seconds, each.bandwidth_seconds)
    is_known = seconds > 0 and any(least.values())  # a delegate's work is not
    return Total(
        name,
        len(launches),
        seconds,
        sum(each.multiply_adds for each in launches),
        sum(each.bytes for each in launches),
        max(least, key=least.__getitem__) if is_known else None,
        sum(least.values()) / seconds if is_known else None,
    )


def by_kernel(launches: Iterable[Launch]) -> list[Total]:
    return _totals(launches, lambda each: [each.kernel])


def by_module(launches: Iterable[Launch]) -> list[Total]:
    """Each module, with all that lies inside it."""
    return _totals(launches, lambda each: enclosing(each.module))


def _totals(launches: Iterable[Launch], names: Callable[[Launch], list[str]]) -> list[Total]:
    groups = defaultdict(list)
    for launch in launches:
        for name in names(launch):
            groups[name].append(launch)
    return sorted((total(*group) for group in groups.items()), key=lambda each: -each.seconds)


def enclosing(module: str) -> list[str]:
    """For "a.b", it is "a" and "a.b"."""
    parts = module.split(".") if module else []
    return [".".join(parts[: depth + 1]) for depth in range(len(parts))]


def timeline(method: str, launches: Sequence[Launch]) -> dict[str, Any]:
    """Chrome's trace format: the launches end to end, inside a slice for each of their modules."""
    events: list[dict[str, Any]] = []
    opened: list[str] = []
    now = 0.0

    def event(phase: str, name: str, **more: Any) -> None:
        events.append({"ph": phase, "name": name, "ts": now * 1e6, "pid": 1, "tid": 1, **more})

    def move_to(path: list[str]) -> None:
        while opened != path[: len(opened)]:
            event("E", opened.pop())
        for name in path[len(opened) :]:
            event("B", name, cat="module")
            opened.append(name)

    for launch in launches:
        move_to([method, *enclosing(launch.module)])
        facts = total(launch.kernel, [launch])._asdict()
        shown = {key: facts[key] for key in ("multiply_adds", "bytes", "limit", "share_of_limit")}
        event("B", launch.kernel, cat="kernel", args={"operator": launch.operator, **shown})
        now += launch.seconds
        event("E", launch.kernel)
    move_to([])
    return {"traceEvents": events, "displayTimeUnit": "ns"}
