"""The PyTorch side: each file format's exporter, and the answers to check against."""

import os
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import int8
from benchmarks.models import build

Inputs = tuple[torch.Tensor, ...]


class Exporter(NamedTuple):
    suffix: str
    # Imported before the clock starts, so that the export's own time is known.
    imports: tuple[str, ...]
    write: Callable[[torch.nn.Module, Inputs, Path], None]


def _rushlight(
    module: torch.nn.Module, inputs: Inputs, path: Path, backend: str | None = None
) -> None:
    import rushlight

    rushlight.export(module, inputs, backend=backend).save(path)


def _executorch(module: torch.nn.Module, inputs: Inputs, path: Path, delegate: bool = True) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = torch.export.export(module, inputs)
    edge = to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()] * delegate)
    path.write_bytes(edge.to_executorch().buffer)


def _onnx(module: torch.nn.Module, inputs: Inputs, path: Path) -> None:
    torch.onnx.export(module, inputs, path, dynamo=True, external_data=False)


XNNPACK = "executorch.backends.xnnpack.partition.xnnpack_partitioner"

# By precision, then by file format.
EXPORTERS = {
    "fp32": {
        "rushlight": Exporter("pte", ("rushlight.exir",), _rushlight),
        "executorch": Exporter("xnnpack.pte", ("executorch.exir", XNNPACK), _executorch),
        "onnx": Exporter("onnx", ("onnxscript",), _onnx),
        "rushlight-xnnpack": Exporter(
            "our-xnnpack.pte", ("rushlight.exir",), partial(_rushlight, backend="xnnpack")
        ),
        "executorch-portable": Exporter(
            "portable.pte", ("executorch.exir",), partial(_executorch, delegate=False)
        ),
    }
}
_INT8_WRITERS: dict[str, Callable[..., None]] = {
    "rushlight": int8.write_rushlight,
    "executorch": int8.write_executorch,
    "onnx": int8.write_onnx,
    "rushlight-xnnpack": partial(int8.write_rushlight, backend="xnnpack"),
    "executorch-portable": partial(int8.write_executorch, delegate=False),
}
EXPORTERS["int8"] = {
    name: EXPORTERS["fp32"][name]._replace(write=write) for name, write in _INT8_WRITERS.items()
}


def export(model: str, precision: str, file_format: str, path: str) -> dict[str, float]:
    """Write one file, and give the seconds spent importing the exporter and exporting."""
    exporter = EXPORTERS[precision][file_format]
    module, inputs = build(model)
    unfinished = Path(path).with_stem(f"partial-{os.getpid()}")
    start = perf_counter()
    for name in exporter.imports:
        import_module(name)
    imported = perf_counter()
    exporter.write(module, inputs, unfinished)
    seconds = {"import": imported - start, "export": perf_counter() - imported}
    unfinished.replace(path)
    return seconds


def write_examples(paths: dict[str, str]) -> None:
    """Save each model's inputs, followed by eager PyTorch's answer."""
    for model, path in paths.items():
        module, inputs = build(model)
        with torch.no_grad():
            np.savez(path, *inputs, module(*inputs))
