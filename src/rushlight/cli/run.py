"""`rushlight run`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import rushlight
from rushlight.cli.calls import bind, choose_method, read_arguments
from rushlight.cli.files import check_destination, write_arrays
from rushlight.cli.printing import say, say_json
from rushlight.cli.progress import abandonable, loading, waiting
from rushlight.preprocessing.labels import Labels

PREDICTIONS = 5


def run(
    model: Path,
    inputs: Sequence[Path],
    output: Path | None,
    method: str | None,
    threads: int | None,
    data: Sequence[Path],
    as_json: bool,
) -> None:
    if output:
        check_destination(output, ".npz", inputs)
    with loading():
        loaded = rushlight.load(model, threads=threads, data=data)
    labels = Labels.from_properties(loaded.properties)
    chosen = choose_method(loaded, method)
    arguments = read_arguments(chosen.signature.inputs, inputs, loaded.properties)
    with abandonable(), waiting("Running"):
        results = name_results(bind(chosen, arguments)())
    if output:
        write_arrays(output, results)

    logits = next(iter(results.values()), np.empty(0))
    predictions = labels.best(logits, PREDICTIONS) if labels and labels.describes(logits) else []
    if as_json:
        outputs = [
            {"name": name, "dtype": x.dtype.name, "shape": x.shape, "values": _json_values(x)}
            for name, x in results.items()
        ]
        say_json({"outputs": outputs, "predictions": [item._asdict() for item in predictions]})
    elif predictions:
        for label, probability in predictions:
            say(f"{probability:6.1%}  {label}")
    else:
        for name, x in results.items():
            values = np.array2string(x.ravel(), precision=5, threshold=12, max_line_width=1000)
            say(f"{name}: {x.dtype.name}{list(x.shape)} {values}")


def name_results(result: Any) -> dict[str, np.ndarray]:
    """Each array in a result, under a name that is safe as a file's name in an archive."""
    leaves = [("_".join(keys), _portable(leaf)) for keys, leaf in _leaves(result, ())]
    named = {name or "output": array for name, array in leaves}
    if len(named) == len(leaves) and all(re.fullmatch(r"[^\W\d]\w*", name) for name in named):
        return named
    return {f"output_{index}": array for index, (_, array) in enumerate(leaves)}


def _leaves(value: Any, keys: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, Mapping | tuple | list):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, (*keys, str(key)))
    elif value is not None:
        yield keys, value


def _portable(value: Any) -> np.ndarray:
    """NumPy's files have no bfloat16 or float8, and float32 holds them exactly."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.isbuiltin == 2 else array


def _json_values(array: np.ndarray) -> Any:
    """A complex number becomes a pair."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    return array.tolist()
