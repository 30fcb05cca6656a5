"""`rushlight export`."""

import functools
import os
import sys
import time
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import click

import rushlight
from rushlight.backends import tflite
from rushlight.cli.files import check_destination
from rushlight.cli.printing import say, say_json, size_text
from rushlight.cli.progress import stages
from rushlight.cli.quiet import torch_messages
from rushlight.cli.summary import delegation_summary
from rushlight.errors import ExportWarning, FileError
from rushlight.formats.delegation import delegation_lines


def export(
    source: str,
    output: Path,
    context: int | None,
    quantize: str | None,
    calibration: Path | None,
    keep_float: Sequence[str],
    backend: str | None,
    allow_fallback: bool,
    host_graph: bool,
    external_weights: bool,
    verify: bool,
    float32_cache: bool,
    as_json: bool,
    verbose: bool,
) -> None:
    _check_quantization(quantize, calibration, keep_float)
    to_tflite = output.suffix.lower() == ".tflite"
    if to_tflite and (backend or external_weights or not (allow_fallback and host_graph)):
        _misused("A .tflite file takes only the options for quantizing.")
    check_destination(output, ".tflite" if to_tflite else ".pte", [])
    start = time.perf_counter()
    log = sys.stderr if as_json else sys.stdout  # for the stages, and whatever the model prints
    with (
        redirect_stdout(log),
        stages(log) as stage,
        torch_messages(verbose),
        _own_warnings() as concerns,
    ):
        stage(f"Loading {source}")
        from rushlight.sources import is_language_model, load_source

        options: dict[str, Any] = {
            "quantize": quantize,
            "keep_float": keep_float,
            "progress": stage,
        }
        program: Any
        if is_language_model(source):
            if to_tflite or backend not in (None, "xnnpack"):
                _misused("A language model cannot go to TFLite or an NPU.")
            from rushlight.llm.exporting import export as export_language_model

            texts = calibration and _texts(calibration)
            program = export_language_model(
                source,
                None,
                context,
                calibration=texts or None,
                backend=backend,
                float32_cache=float32_cache,
                **options,
            )
        else:
            _check_other_model(quantize, calibration, context, float32_cache)
            loaded = load_source(source)
            captured = loaded.captured(stage)
            options["calibration"] = calibration and _samples(
                captured.methods, calibration, loaded.properties
            )
            if to_tflite:
                program = tflite.export(captured, **options)
            else:
                options |= {"allow_fallback": allow_fallback, "host_graph": host_graph}
                program = rushlight.export(
                    captured,
                    backend=backend,
                    verify=verify,
                    properties=loaded.properties,
                    **options,
                )
        if to_tflite:
            save, reports = program.save, program.lines()
        else:
            save = functools.partial(program.save, external_weights=external_weights)
            reports = delegation_lines(program.delegation)
        stage(f"Writing {output}")
        save(output)
    size, seconds = output.stat().st_size, time.perf_counter() - start
    if as_json:
        written = {"file": str(output), "bytes": size, "seconds": seconds}
        return say_json(written | _reports(program) | {"warnings": concerns})
    warned = [line for concern in concerns for line in f"Warning: {concern}".splitlines()]
    for line in [
        *(program.quantization.lines() if program.quantization else ()),
        *reports,
        *warned,
    ]:
        say(line)
    say(f"Wrote {output} ({size_text(size)}) in {seconds:.1f} s")


@contextmanager
def _own_warnings() -> Iterator[list[str]]:
    """Collects ours for the report, as the libraries' are hidden."""
    concerns, show = list[str](), warnings.showwarning

    def collect(message: Any, category: type[Warning], *rest: Any) -> None:
        if category is ExportWarning:
            concerns.extend({str(message)}.difference(concerns))
        else:
            show(message, category, *rest)

    with warnings.catch_warnings(action="always", category=ExportWarning):
        warnings.showwarning = collect  # type: ignore[assignment]
        yield concerns


def _reports(program: Any) -> dict[str, Any]:
    quantization = {"quantization": program.quantization and asdict(program.quantization)}
    if hasattr(program, "layouts"):
        layouts = program.layouts.items()
        named = {side: {name: each.name.lower() for name, each in x.items()} for side, x in layouts}
        return quantization | {"layouts": named}
    methods = program.delegation.items()
    return quantization | {"delegation": {name: delegation_summary(x) for name, x in methods}}


def _check_quantization(
    quantize: str | None, calibration: Path | None, kept: Collection[str]
) -> None:
    if not quantize and (calibration or kept):
        _misused("--calibration and --keep-float need --quantize.")
    if calibration and not os.path.exists(calibration):
        raise FileError(f"cannot read {calibration}: there is no such file or folder")


def _check_other_model(
    quantize: str | None, calibration: Path | None, context: int | None, float32_cache: bool
) -> None:
    if context is not None or float32_cache:
        option = "--float32-cache" if float32_cache else "--context"
        _misused(f"{option} is for causal language models from Hugging Face.")
    if quantize == "int8" and not calibration:
        _misused("--quantize int8 needs --calibration, a folder of pictures or a .npz file.")
    if quantize == "int8-dynamic" and calibration:
        _misused(f"--quantize {quantize} takes no --calibration: it finds its ranges as it runs.")


def _misused(problem: str) -> NoReturn:
    raise click.UsageError(problem, click.get_current_context())


def _texts(path: Path) -> list[str]:
    """A text file, or each one in a folder."""
    texts = []
    for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
        try:
            texts += [] if file.is_dir() else [file.read_text("utf-8-sig")]
        except (OSError, UnicodeDecodeError) as error:
            raise FileError(f"cannot read {file} as UTF-8 text: {error}") from None
    if not any(text.strip() for text in texts):
        raise FileError(f"{path} holds no text to calibrate on")
    return texts


def _samples(methods: dict[str, Any], path: Path, properties: dict[str, Any]) -> dict[str, Any]:
    """With several methods, the path is a folder that has NAME.npz or a folder NAME for each."""
    from rushlight.cli.samples import Samples

    def place(name: str) -> Path:
        own = path / name if os.path.isdir(path / name) else path / f"{name}.npz"
        return own if len(methods) > 1 else path

    return {name: Samples(method, [place(name)], properties) for name, method in methods.items()}
