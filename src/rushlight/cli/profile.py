"""`rushlight profile`."""

import json
from collections.abc import Sequence
from pathlib import Path

from rushlight.cli.calls import arguments_to_time, bind, choose_method
from rushlight.cli.printing import say_json, say_table, time_text
from rushlight.cli.progress import abandonable, loading, waiting
from rushlight.devtools import profiling
from rushlight.devtools.profiling import Launch, Total
from rushlight.errors import InputError
from rushlight.formats.files import write_atomically
from rushlight.runtime import Model, Program
from rushlight.runtime.peaks import Peaks


def profile(
    model: Path,
    inputs: Sequence[Path],
    trace: Path | None,
    top: int,
    seconds: float,
    method: str | None,
    threads: int | None,
    data: Sequence[Path],
    as_json: bool,
) -> None:
    if trace and trace.suffix != ".json":  # `--trace model.pte` must not replace a model
        raise InputError(f"--trace takes the name of a .json file to write, not {trace}")
    with loading():
        loaded = Model(Program(model, data, threads, traced=True))
    chosen, peaks = choose_method(loaded, method), Peaks(loaded.threads)
    arguments = arguments_to_time(chosen.signature.inputs, inputs, loaded.properties)
    with abandonable(), waiting("Timing"):
        launches = profiling.profile(chosen, bind(chosen, arguments), peaks, seconds)
    if trace:
        write_atomically(trace, json.dumps(profiling.timeline(chosen.name, launches)).encode())

    whole = profiling.total(chosen.name, launches)
    kernels, modules = profiling.by_kernel(launches), profiling.by_module(launches)
    kinds = sorted({profiling.arithmetic_of(each.name) for each in kernels if each.multiply_adds})
    rates = {kind: peaks.multiply_adds_per_second(kind) for kind in kinds}
    reading = peaks.bytes_per_second(chosen.weight_bytes)
    setting = {"target": loaded.target, "threads": loaded.threads}
    if as_json:
        lists: dict[str, Sequence[Total | Launch]]
        lists = {"kernels": kernels, "modules": modules, "launches": launches}
        return say_json(
            {
                "method": chosen.name,
                **setting,
                "limits": {"multiply_adds_per_second": rates, "weight_bytes_per_second": reading},
                "total": whole._asdict(),
                **{name: [each._asdict() for each in rows] for name, rows in lists.items()},
            }
        )
    summary = [
        ("time in kernels", time_text(whole.seconds)),
        ("of limit", _share_text(whole)),
        *((f"{kind} limit", f"{rate / 1e9:.1f} G multiply-adds/s") for kind, rate in rates.items()),
        ("weights' limit", f"{reading / 1e9:.1f} GB/s"),
    ]
    say_table(f"{model}: {chosen.name}", [*summary, *setting.items()])
    _say_totals("kernel", kernels[:top], whole)
    _say_totals("module", _outline(modules, top), whole)


def _outline(modules: list[Total], top: int) -> list[Total]:
    """The slowest modules, each after its parent. One that only wraps another is left out."""
    wrappers = {(each.name.rpartition(".")[0], each.launches) for each in modules}
    shown = [each for each in modules if (each.name, each.launches) not in wrappers][:top]
    rank = {each.name: number for number, each in enumerate(modules)}
    return sorted(shown, key=lambda each: [rank[n] for n in profiling.enclosing(each.name)])


def _say_totals(kind: str, totals: list[Total], whole: Total) -> None:
    rows = [
        (
            each.name,
            time_text(each.seconds),
            f"{each.seconds / (whole.seconds or 1):.1%}",
            each.launches,
            _share_text(each),
        )
        for each in totals
    ]
    if rows:
        say_table(f"By {kind}", [(kind, "time", "share", "launches", "of limit"), *rows])


def _share_text(total: Total) -> str:
    return f"{total.share_of_limit:.0%} {total.limit}" if total.limit else "unknown"
