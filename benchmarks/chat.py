"""A language model in int4, beside llama.cpp's Q4_0."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from rich.table import Table

from benchmarks import chat_measurements as ours
from benchmarks.engines import OURS
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.perplexity import texts
from benchmarks.tables import figures_table
from benchmarks.workspace import Workspace, note

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PEER, HALF = "llama.cpp", "llama.cpp, f16"
ROUNDS, REPEATS = 2, 3
MEMORY_ALLOWANCE = 200_000_000
# Our perplexity may be this multiple of the peer's before it counts as a wrong answer.
WORST_PERPLEXITY = 1.1
_PROMPT, _PROMPT_TOKENS = "What is the capital of France?", 37


class Load(NamedTuple):
    prompt: int = 0
    generated: int = 0
    depth: int = 0


LOADS = {
    "prefill, 128 tokens": Load(prompt=128),
    "prefill, 512 tokens": Load(prompt=512),
    "decode": Load(generated=64),
    "decode after 1024 tokens": Load(generated=64, depth=1024),
}


@dataclass
class Speeds:
    threads: int
    tokens_per_second: dict[str, dict[str, float]] = field(default_factory=dict)
    first_token_seconds: dict[str, float] = field(default_factory=dict)
    bandwidth: float = 0.0
    """Bytes a second, over a buffer the size of our weights."""


@dataclass
class Report:
    file_bytes: dict[str, int]
    weight_bytes: int
    cache_bytes: int
    peak_bytes: dict[str, int]
    perplexity: dict[str, dict[str, float]] = field(default_factory=dict)
    speeds: list[Speeds] = field(default_factory=list)

    def wrong_answers(self) -> list[str]:
        return [
            f"{OURS} on {text}, with a perplexity of {each[OURS]:.2f} against {each[PEER]:.2f}"
            for text, each in self.perplexity.items()
            if not each[OURS] <= WORST_PERPLEXITY * each[PEER]
        ]


def run(workspace: Workspace, threads: Sequence[int], export: bool) -> Report:
    workspace.folder.mkdir(parents=True, exist_ok=True)
    peer, file = (
        LlamaCpp(workspace.folder, MODEL),
        workspace.folder / f"{Path(MODEL).name}.int4.pte",
    )
    peer.prepare()
    path = str(file)
    if export or not file.exists():
        note(f"Exporting {MODEL} for {OURS}")
        workspace.call(ours.export, MODEL, path)

    note("Measuring memory")
    # The first of these compiles the model for all that follows.
    peaks = {name: workspace.call(ours.peak_bytes, path) for name in ("cold cache", "warm cache")}
    sizes = workspace.call(ours.sizes, path)
    files = {OURS: file.stat().st_size, PEER: peer.file("Q4_0").stat().st_size}
    report = Report(files, sizes["weights"], sizes["cache"], peaks)
    for name, text in texts().items():
        half, quantized = (peer.perplexity(each, name, text) for each in ("f16", "Q4_0"))
        note(f"Taking {OURS}'s perplexity on {name}")
        own = workspace.call(ours.perplexity, path, half["chunks"])
        report.perplexity[name] = {
            OURS: own,
            PEER: quantized["perplexity"],
            HALF: half["perplexity"],
        }
    report.speeds = [_speeds(workspace, peer, path, report.weight_bytes, n) for n in threads]
    return report


def _speeds(workspace: Workspace, peer: LlamaCpp, path: str, weights: int, threads: int) -> Speeds:
    speeds = Speeds(threads)
    engines: dict[str, Callable[..., float]] = {
        OURS: partial(workspace.call, ours.speed, path),
        PEER: peer.speed,
    }
    for name, load in LOADS.items():
        note(f"Timing {name}, threads: {threads}")
        best = speeds.tokens_per_second[name] = dict.fromkeys(engines, 0.0)
        for engine in [*engines] * ROUNDS:
            best[engine] = max(best[engine], engines[engine](threads, *load, REPEATS))
        if load.generated:
            measured = workspace.call(ours.bandwidth, threads, weights)
            speeds.bandwidth = max(speeds.bandwidth, measured)

    command = sys.executable, "-m", "rushlight", "chat", path, "--prompt", _PROMPT
    starts: dict[str, Callable[[], object]] = {
        OURS: partial(workspace.output_of, *command, "--max-tokens", 1, "--threads", threads),
        PEER: partial(peer.first_token, threads, _PROMPT_TOKENS),
    }
    rounds = [{engine: _seconds(start) for engine, start in starts.items()} for _ in range(REPEATS)]
    speeds.first_token_seconds = {name: median(each[name] for each in rounds) for name in starts}
    return speeds


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def tables(report: Report) -> list[Table]:
    quality = figures_table(MODEL, ["", OURS, PEER, "ratio", HALF])
    _add(quality, "file, MB", {name: size / 1e6 for name, size in report.file_bytes.items()}, ".1f")
    for text, figures in report.perplexity.items():
        _add(quality, f"perplexity, {text}", figures, ".3f")

    memory = figures_table("Peak memory, MB", ["", OURS, "file + key-value cache + 200"])
    bound = report.file_bytes[OURS] + report.cache_bytes + MEMORY_ALLOWANCE
    for name, peak in report.peak_bytes.items():
        memory.add_row(name, f"{peak / 1e6:.0f}", f"{bound / 1e6:.0f}")
    return [quality, *(_speed_table(report, each) for each in report.speeds), memory]


def _speed_table(report: Report, speeds: Speeds) -> Table:
    table = figures_table(f"Threads: {speeds.threads}", ["", OURS, PEER, "ratio"])
    for name, figures in speeds.tokens_per_second.items():
        _add(table, f"{name}, tokens/s", figures, ".0f")
    read = {OURS: report.weight_bytes, PEER: report.file_bytes[PEER]}
    decode = speeds.tokens_per_second["decode"]
    shares = {name: decode[name] * size / speeds.bandwidth for name, size in read.items()}
    _add(table, f"decode, share of {speeds.bandwidth / 1e9:.1f} GB/s", shares, ".0%")
    _add(table, "a process that gives one token, s", speeds.first_token_seconds, ".2f")
    return table


def _add(table: Table, name: str, figures: dict[str, float], style: str) -> None:
    own, peer, *others = (format(figure, style) for figure in figures.values())
    table.add_row(name, own, peer, f"{figures[OURS] / figures[PEER]:.2f}", *others)
