"""The folder of exported files, and the processes that make and measure them."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from benchmarks import exporters
from benchmarks.engines import ENGINES, OURS

# The largest error allowed, as a share of the largest output, by precision.
TOLERANCES = {"fp32": 1e-4, "int8": 0.5}
# Quantization's error depends on the model, so ours must also be near the best peer's.
INT8_MARGIN = 2

# OpenVINO reports its use unless CI is true.
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "CI": "true"}


def note(text: str) -> None:
    click.echo(text, err=True)


def output_of(*command: object, environment: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    child = subprocess.run(
        words,
        cwd=Path(__file__).parent.parent,
        env=os.environ | NO_TELEMETRY | (environment or {}),
        capture_output=True,
        text=True,
        errors="replace",
    )
    if child.returncode:
        raise click.ClickException(
            f"{' '.join(words)[:500]} ended with status {child.returncode}:\n"
            + "\n".join(child.stderr.splitlines()[-20:])
        )
    return child.stdout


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

    def prepare(self, models: Iterable[str], engines: Iterable[str], export_ours: bool) -> None:
        """Take PyTorch's answers afresh, and export the files that are missing."""
        self.folder.mkdir(parents=True, exist_ok=True)
        note("Running eager PyTorch")
        self.call(exporters.write_examples, {model: self.example(model) for model in models})
        for model in models:
            for engine in engines:
                stale = export_ours and ENGINES[engine].file_format.startswith(OURS)
                if stale or not Path(self.file(model, engine)).exists():
                    with sparing_peers(engine):
                        self.export(model, engine)

    def export(self, model: str, engine: str) -> dict[str, float]:
        note(f"Exporting {model} for {engine}")
        file_format, path = ENGINES[engine].file_format, self.file(model, engine)
        return self.call(exporters.export, model, self.precision, file_format, path)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Run a function in a new process, since an engine's idle threads spin."""
        target = [function.__module__, function.__name__, json.dumps(arguments)]
        printed = self.output_of(sys.executable, "-m", "benchmarks.child", *target)
        return json.loads(printed.splitlines()[-1])

    def output_of(self, *command: object) -> str:
        return output_of(*command, environment={"RUSHLIGHT_CACHE": str(self.cache)})
