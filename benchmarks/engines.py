"""How each engine loads a file and runs it. Only the chosen engine is ever imported."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Call = Callable[[], Any]
OURS = "rushlight"


class Engine(NamedTuple):
    file_format: str
    # From a file, a thread count and inputs to a call that returns the model's one output.
    bind: Callable[[str, int, list[np.ndarray]], Call]


def _rushlight(path: str, threads: int, inputs: list[np.ndarray]) -> Call:
    import rushlight

    model = rushlight.load(path, threads=threads)
    return lambda: model(*inputs)


def _executorch(path: str, threads: int, inputs: list[np.ndarray]) -> Call:
    import torch
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(threads)
    program = Runtime.get().load_program(path)
    method = program.load_method("forward")
    tensors = [torch.from_numpy(x) for x in inputs]
    # The method reads its program's memory without owning it.
    return lambda keep_alive=program: method.execute(tensors)[0]  # type: ignore[misc]


def _onnxruntime(path: str, threads: int, inputs: list[np.ndarray]) -> Call:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)[0]


def _openvino(path: str, threads: int, inputs: list[np.ndarray]) -> Call:
    import openvino

    options = {
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # Or it may compute in bfloat16.
    }
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True)[0]


ENGINES = {
    OURS: Engine(OURS, _rushlight),
    "executorch": Engine("executorch", _executorch),
    "onnxruntime": Engine("onnx", _onnxruntime),
    "openvino": Engine("onnx", _openvino),
    "rushlight-on-portable": Engine("executorch-portable", _rushlight),
    "rushlight-on-xnnpack": Engine("executorch", _rushlight),
    "executorch-on-ours": Engine("rushlight-xnnpack", _executorch),
}
PEERS = [OURS, "executorch", "onnxruntime", "openvino"]
# Each runtime on its own files, then on the other's.
CROSSINGS = {
    OURS: ["rushlight-on-portable", "rushlight-on-xnnpack"],
    "executorch": ["executorch-on-ours"],
}
