"""The folder of exported files, and the processes that make and measure them."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks import child, exporters
from benchmarks.engines import ENGINES, OURS

# The largest error allowed, as a share of the largest output, by precision.
TOLERANCES = {"fp32": 1e-4, "int8": 0.5}
# Quantization's error depends on the model, so ours must also be near the best peer's.
INT8_MARGIN = 2

# Marks a file that a peer cannot export. Delete it to try again.
_REFUSED = ".refused"

# OpenVINO reports its use unless CI is true.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CI": "true"}


def note(text: str) -> None:
    click.echo(text, err=True)


def output_of(*command: object, environment: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    process = subprocess.run(
        words,
        cwd=Path(__file__).parent.parent,
        env=os.environ | NO_TELEMETRY | (environment or {}),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if process.returncode:
        raise click.ClickException(
            f"{' '.join(words)[:500]} ended with status {process.returncode}:\n"
            + "\n".join(process.stderr.splitlines()[-20:])
        )
    return process.stdout


@contextmanager
def sparing_peers(engine: str) -> Iterator[None]:
    """A peer that fails is reported and drops out. Our own failure ends the run."""
    try:
        yield
    except click.ClickException as error:
        if OURS in engine or OURS in ENGINES[engine].file_format:
            raise
        note(f"{engine} failed: {error.message}")


@dataclass(frozen=True)
class Workspace:
    folder: Path
    # Rushlight's compile cache, which is never the user's own.
    cache: Path
    precision: str = "fp32"

    def file(self, model: str, engine: str) -> str:
        suffix = exporters.EXPORTERS[self.precision][ENGINES[engine].file_format].suffix
        return str(self.folder / f"{model}.{self.precision}.{suffix}")

    def example(self, model: str) -> str:
        return str(self.folder / f"{model}.npz")

    def is_right(self, engine: str, errors: dict[str, float]) -> bool:
        allowed = [TOLERANCES[self.precision]]
        if self.precision == "int8" and OURS in engine:
            allowed += [INT8_MARGIN * error for peer, error in errors.items() if OURS not in peer]
        return errors[engine] <= min(allowed)

    def prepare(self, models: Sequence[str], engines: Iterable[str], export_ours: bool) -> None:
        """Write the files that are missing, and with `export_ours`, ours and PyTorch's answers."""
        self.folder.mkdir(parents=True, exist_ok=True)
        examples = {m: self.example(m) for m in models}
        if examples := {m: p for m, p in examples.items() if export_ours or not Path(p).exists()}:
            note("Running eager PyTorch")
            self.call(exporters.write_examples, examples)
        for file_format, engine in {ENGINES[each].file_format: each for each in engines}.items():
            stale = export_ours and file_format.startswith(OURS)
            self.export(
                [m for m in models if stale or not self._was_tried(self.file(m, engine))], engine
            )

    def export(self, models: Sequence[str], engine: str) -> dict[str, dict[str, float]]:
        """The seconds that each model took, of those that the engine can export."""
        if models:
            note(f"Exporting for {engine}, in {self.precision}: {', '.join(models)}")
        file_format = ENGINES[engine].file_format
        jobs = {m: [m, self.precision, file_format, self.file(m, engine)] for m in models}
        seconds = self.call_each(engine, exporters.export, jobs)
        for model in jobs.keys() - seconds.keys():
            Path(self.file(model, engine) + _REFUSED).touch()
        return seconds

    def _was_tried(self, path: str) -> bool:
        return Path(path).exists() or Path(path + _REFUSED).exists()

    def call_each(
        self, engine: str, function: Callable[..., Any], jobs: dict[str, list[Any]]
    ) -> dict[str, Any]:
        """The result of each job that succeeds. They share a process, since imports are slow."""
        try:
            where = function.__module__, function.__name__
            outcomes = self.call(child.each, *where, jobs) if jobs else {}
        except click.ClickException as crash:
            if len(jobs) > 1:  # Find which of them ends the process.
                alone = (self.call_each(engine, function, {name: jobs[name]}) for name in jobs)
                return {name: result for results in alone for name, result in results.items()}
            outcomes = {name: {"failure": crash.message} for name in jobs}
        for name, outcome in outcomes.items():
            with sparing_peers(engine):
                if "failure" in outcome:
                    raise click.ClickException(f"on {name}: {outcome['failure']}")
        return {name: each["result"] for name, each in outcomes.items() if "result" in each}

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function in a new process, since an engine's idle threads spin."""
        target = [function.__module__, function.__name__, json.dumps(arguments)]
        printed = self.output_of(sys.executable, "-m", "benchmarks.child", *target)
        return json.loads(printed.splitlines()[-1])

    def output_of(self, *command: object) -> str:
        return output_of(*command, environment={"RUSHLIGHT_CACHE": str(self.cache)})
