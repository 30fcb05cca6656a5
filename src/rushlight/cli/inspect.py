"""`rushlight inspect`."""

from pathlib import Path

from rushlight.cli.files import check_destination
from rushlight.cli.printing import say, say_json, say_table, size_text
from rushlight.cli.summary import port_text, property_text, summarize
from rushlight.formats.files import map_file, unchanged, write_atomically
from rushlight.formats.pte import ProgramFile


def inspect(model: Path, html: Path | None, as_json: bool) -> None:
    if html:
        check_destination(html, ".html", [model])
    with unchanged([data := map_file(model)]):
        file = ProgramFile(data, str(model))
        summary = summarize(file)
        if html:
            from rushlight.cli import page

            write_atomically(html, page.render(file, summary))
    if as_json:
        return say_json(summary)
    if html:
        return say(f"Wrote {html}")
    sizes = summary["bytes"].items()
    say_table(str(model), [(part.replace("_", " "), size_text(n)) for part, n in sizes if n])
    for method in summary["methods"]:
        name = method["name"]
        for kind in ("inputs", "outputs"):
            say_table(f"{name}: {kind}", [(port["name"], port_text(port)) for port in method[kind]])
        for kind in ("operators", "delegates"):
            counts = method[kind]
            say_table(f"{name}: calls to {kind}", zip(counts.values(), counts, strict=True))
        if (info := file.metadata.methods.get(name)) and info.delegation:
            say_table(f"{name}: delegation", [(line,) for line in info.delegation.lines()])
        if planned := method["planned_bytes"]:
            say_table(f"{name}: memory", [("planned in the file", size_text(planned))])
    properties = summary["properties"].items()
    say_table("properties", [(key, property_text(value)) for key, value in properties])
