"""`rushlight build`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rushlight import standalone
from rushlight.cli.printing import say, say_json, say_table, size_text
from rushlight.cli.progress import waiting


def list_targets() -> None:
    rows = [
        (name, platform.summary, ", ".join(target.name for target in platform.cpus))
        for name, platform in standalone.PLATFORMS.items()
    ]
    say_table("Targets, and their CPU levels with the default first", rows)


def build(
    model: Path, target: str, output: Path, data: Sequence[Path], as_json: bool, **options: Any
) -> None:
    with waiting("Building"):
        report = standalone.build(model, target, output, data=data, **options)
    if as_json:
        return say_json(report._asdict() | {"files": list(map(str, report.files))})
    say(f"Built {report.name} for {report.target} ({report.cpu}) in {output}")
    say_table("Files", [(path.name, size_text(path.stat().st_size)) for path in report.files])
    flash = [("code", report.code_bytes), ("weights", report.weight_bytes)]
    ram = [
        ("activations", report.instance_bytes - report.state_bytes),
        ("state", report.state_bytes),
        ("inputs and outputs", report.argument_bytes),
        ("stack", report.stack_bytes),
    ]
    for title, parts in (("Flash", flash), ("RAM", ram)):
        total = size_text(sum(size for _, size in parts))
        say_table(f"{title}: {total}", [(part, size_text(size)) for part, size in parts if size])
