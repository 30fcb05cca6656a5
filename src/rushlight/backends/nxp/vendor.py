"""Running NXP's converter, in a process of its own: it exits when it fails."""

import functools
import os
import subprocess
import sys
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from rushlight.backends.nxp.payload import Ports
from rushlight.backends.tflite.file import operator_names, read_model
from rushlight.errors import ExportError

CUSTOM_OPERATOR = "NeutronGraph"
# Newest first.
_PACKAGES = ("eiq_neutron_sdk", *(f"neutron_converter_SDK_25_{n}" for n in ("09", "06", "03")))
_OPTIONS = {"minNumOpsPerGraph": 1, "excludeGraphPasses": "HoistSliceAboveTranspose,MergeTranspose"}
# The payload's version, by how many outputs follow the real ones.
_VERSIONS = {1: 0, 3: 1}


def installed_package() -> str | None:
    return next(filter(find_spec, _PACKAGES), None)


# The partitioner tries each graph out, and the backend then asks for the same one.
@functools.lru_cache(maxsize=8)
def convert(model: bytes, package: str, target: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "model.tflite")).write_bytes(model)
        done = subprocess.run(
            [sys.executable, "-P", "-m", __name__, package, target, file],
            capture_output=True,
            errors="replace",
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
        if not (result := file.with_suffix(".out")).exists():
            last = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
            raise ExportError(
                f"NXP's converter failed for the target {target!r} "
                f"with status {done.returncode}: {last}"
            )
        return result.read_bytes()


def parts_of(converted: bytes) -> tuple[Ports, list[bytes]]:
    """The ports of the converter's one operator, and its microcode, weights and kernels."""
    model = read_model(converted)
    graph, names = model.subgraphs[0], operator_names(model)
    if names != [CUSTOM_OPERATOR]:
        raise ExportError(f"NXP's converter gave {names}, not one {CUSTOM_OPERATOR}.")
    (call,) = graph.operators
    inputs, outputs = list(graph.inputs), list(graph.outputs)
    try:
        ports = Ports(
            [inputs.index(tensor) for tensor in call.inputs[:-3]],
            [outputs.index(tensor) for tensor in call.outputs[: len(outputs)]],
            _VERSIONS[len(call.outputs) - len(outputs)],
        )
    except ValueError, KeyError:
        raise ExportError(
            f"The operands of the {CUSTOM_OPERATOR} from NXP's converter are not the graph's."
        ) from None
    buffers = (model.buffers[graph.tensors[tensor].buffer].data for tensor in call.inputs[-3:])
    return ports, [b"" if data is None else bytes(data) for data in buffers]


def _convert_here(package: str, target: str, file: str) -> None:
    converter = getattr(import_module(package), "neutron_converter", None)
    converter = converter or import_module(f"{package}.neutron_converter")
    context = converter.CompilationContext()
    context.targetOpts = converter.getNeutronTarget(target)
    for name, value in _OPTIONS.items():
        if hasattr(context.compilationOpts, name):  # Older releases lack them.
            setattr(context.compilationOpts, name, value)
    converted = converter.convertModel(list(Path(file).read_bytes()), context)
    Path(file).with_suffix(".out").write_bytes(bytes(converted))


if __name__ == "__main__":
    _convert_here(*sys.argv[1:])
