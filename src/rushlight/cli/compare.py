"""`rushlight compare`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

from rushlight.cli.calls import method_name
from rushlight.cli.printing import say, say_json, say_table
from rushlight.cli.progress import waiting
from rushlight.cli.quiet import torch_messages
from rushlight.formats.files import map_file


def compare(
    source: str,
    model: Path,
    inputs: Sequence[Path],
    method: str | None,
    data: Sequence[Path],
    as_json: bool,
    verbose: bool,
) -> None:
    map_file(model)  # A wrong name is refused before PyTorch loads.
    log = sys.stderr if as_json else sys.stdout  # for whatever the model prints
    with waiting("Comparing"), redirect_stdout(log), torch_messages(verbose):
        from rushlight.sources import load_source

        loaded = load_source(source)
        from rushlight import devtools
        from rushlight.cli.samples import Samples

        methods = loaded.captured().methods
        name = method_name(methods, method)
        samples = Samples(methods[name], inputs, loaded.properties)
        result = devtools.compare(methods[name], model, samples, name, data)

    if as_json:
        say_json({"layers": [each._asdict() for each in result.layers], "outputs": result.outputs})
        return
    rows = [
        (f"{each.own:6.1f}", f"{each.total:6.1f}", "" if each.quantized else "float", each.module)
        for each in result.layers
    ]
    if rows:
        heading = ("   own", " total", "", "layer")
        say_table("Signal to noise in dB, worst first", [heading, *rows])
    else:
        say("No layer can be measured: those inside delegates, branches and loops are hidden.")
    say(f"Results: {', '.join(f'{ratio:.1f} dB' for ratio in result.outputs) or 'none is float'}")
    if worst := next((each for each in result.layers if each.quantized), None):
        say(f"The quantized layer that adds most noise is {worst.module}: see export --keep-float.")
