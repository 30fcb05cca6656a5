"""Built libraries: from C against from Python, and under Node against onnxruntime-web."""

import json
import platform
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import click
import numpy as np
from rich.table import Table

from benchmarks import measurements
from benchmarks.engines import OURS
from benchmarks.race import ROUNDS
from benchmarks.tables import figures_table
from benchmarks.workspace import Workspace, note

HERE = Path(__file__).parent
MODELS = ("mobilenet_v2", "keyword_spotter", "minilm")
WEB_PEER, WEB_PEER_VERSION = "onnxruntime-web", "1.31.1"
PYTHON, C, NODE = (f"{OURS} in {language}" for language in ("Python", "C", "Node"))


@dataclass
class Contest:
    """One model on one thread. `seconds` and `errors` are by engine."""

    model: str
    code_bytes: dict[str, int]
    seconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, float] = field(default_factory=dict)
    threads: int = 1


def build(path: str, folder: str) -> dict[str, int]:
    """Both libraries, of which the native one is for the processor that `load` compiles for."""
    from rushlight import standalone
    from rushlight.compiler.processors import host_target

    cpus = {f"{platform.machine()}-linux": host_target().name, "wasm32": None}
    reports = (standalone.build(path, each, folder, cpu=cpus[each], name="net") for each in cpus)
    return dict(zip((C, NODE), (report.code_bytes for report in reports), strict=True))


def _output(folder: Path, *command: object) -> str:
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


def _timed(folder: Path, expected: np.ndarray, *command: object) -> dict[str, float]:
    """The command prints each call's seconds, and writes the result to a file."""
    times = np.array(_output(folder, *command).split(), float)
    result = np.fromfile(folder / "result.bin", expected.dtype).reshape(expected.shape)
    (folder / "result.bin").unlink()
    error = measurements.relative_error(result, expected)
    return {"seconds": float(np.median(times)), "error": error}


def run(workspace: Workspace, model: str, seconds: float) -> Contest:
    note(f"Building and timing {model}")
    if not (workspace.folder / "node_modules" / WEB_PEER).exists():
        package = f"{WEB_PEER}@{WEB_PEER_VERSION}"
        _output(workspace.folder, "npm", "install", "--ignore-scripts", "--prefix", ".", package)
    folder, path = workspace.folder / f"{model}.built", workspace.file(model, OURS)
    contest = Contest(model, workspace.call(build, path, str(folder)))
    with np.load(workspace.example(model)) as arrays:
        *inputs, expected = arrays.values()
    files = [f"{number}.bin" for number in range(len(inputs))]
    for name, array in zip(files, inputs, strict=True):
        array.tofile(folder / name)
    arguments = ",".join(f"data[{n}],{x.nbytes}" for n, x in enumerate([*inputs, expected]))
    options = ["-O2", "-I.", f"-DARGUMENTS={arguments}", f"-DRESULT_BYTES={expected.nbytes}"]
    _output(folder, "cc", *options, HERE / "latency.c", "libnet.a", "-lm", "-pthread", "-olatency")

    described = json.dumps([(x.dtype.name, x.shape) for x in inputs])
    node = partial(_timed, folder, expected, "node", HERE / "latency.mjs", seconds, described)
    example = workspace.example(model)
    engines = {
        PYTHON: partial(workspace.call, measurements.latency, OURS, path, 1, example, seconds),
        C: partial(_timed, folder, expected, "./latency", seconds, *files),
        NODE: partial(node, "net.mjs"),
        WEB_PEER: partial(node, workspace.file(model, "onnxruntime")),
    }
    for engine in list(engines) * ROUNDS:
        result = engines[engine]()
        contest.seconds[engine] = min(result["seconds"], contest.seconds.get(engine, np.inf))
        contest.errors[engine] = max(result["error"], contest.errors.get(engine, 0.0))
    return contest


def table(contests: Sequence[Contest]) -> Table:
    columns = ["model", "C", "Python", "code, kB", "Node", WEB_PEER, "code, kB", "worst error"]
    result = figures_table(
        "Milliseconds on one thread (and as a multiple of the library's)", columns
    )
    for contest in contests:
        cells = []
        for ours, other in ((C, PYTHON), (NODE, WEB_PEER)):
            time, others = contest.seconds[ours], contest.seconds[other]
            cells += [f"{time * 1e3:.4g}", f"{others * 1e3:.4g} ({others / time:.2f}x)"]
            cells.append(f"{contest.code_bytes[ours] / 1e3:.0f}")
        result.add_row(contest.model, *cells, f"{max(contest.errors.values()):.1e}")
    return result
