"""`rushlight inspect`."""

import json
from pathlib import Path
from typing import Any

from rushlight.cli.printing import say_json, say_table, size_text
from rushlight.cli.summary import summarize
from rushlight.formats.files import map_file
from rushlight.formats.pte import ProgramFile

PROPERTY_WIDTH = 64


def inspect(model: Path, as_json: bool) -> None:
    file = ProgramFile(map_file(model), str(model))
    summary = summarize(file)
    if as_json:
        say_json(summary)
        return
    sizes = summary["bytes"].items()
    say_table(str(model), [(part.replace("_", " "), size_text(n)) for part, n in sizes if n])
    for method in summary["methods"]:
        name = method["name"]
        for kind in ("inputs", "outputs"):
            say_table(f"{name}: {kind}", [(port["name"], _port(port)) for port in method[kind]])
        for kind in ("operators", "delegates"):
            counts = method[kind]
            say_table(f"{name}: calls to {kind}", zip(counts.values(), counts, strict=True))
        if (info := file.metadata.methods.get(name)) and info.delegation:
            say_table(f"{name}: delegation", [(line,) for line in info.delegation.lines()])
        if planned := method["planned_bytes"]:
            say_table(f"{name}: memory", [("planned in the file", size_text(planned))])
    say_table("properties", [(key, _brief(value)) for key, value in summary["properties"].items()])


def _port(port: dict[str, Any]) -> str:
    if port["type"] != "tensor":
        return port["type"] + (f" = {port['value']}" if "value" in port else "")
    if "minimum" not in port:
        return f"{port['dtype']}{port['shape']}" + (" at most" if port["dynamic"] else "")
    bounds = zip(port["minimum"], port["shape"], strict=True)
    axes = [str(high) if low == high else f"{low}..{high}" for low, high in bounds]
    return f"{port['dtype']}[{', '.join(axes)}]"


def _brief(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= PROPERTY_WIDTH else text[: PROPERTY_WIDTH - 3] + "..."
