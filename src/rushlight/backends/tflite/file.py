"""`.tflite` files, through the classes that LiteRT generates from its schema."""

from typing import Any

import flatbuffers
import numpy as np

from rushlight.backends.tflite.extra import require
from rushlight.backends.tflite.graph import Graph, Operator, Tensor
from rushlight.errors import UnsupportedError

ALIGNMENT = 16
_LAST_SHORT_CODE = 127
# An operator's table of options is named after it, except for these.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    "MEAN": "Reducer",
}


def _schema() -> Any:
    return require("ai_edge_litert.schema_py_generated", "Converting to TFLite")


def aligned(data: bytes) -> bytes:
    return data + bytes(-len(data) % ALIGNMENT)


def write_model(graph: Graph) -> bytes:
    schema, operators = _schema(), graph.operators
    used = [tensor for each in operators for tensor in (*each.inputs, each.output) if tensor]
    numbers = {tensor: i for i, tensor in enumerate(dict.fromkeys([*graph.inputs, *used]))}
    codes = list(dict.fromkeys(each.code for each in operators))

    model, subgraph = schema.ModelT(), schema.SubGraphT()
    model.version, model.description, model.subgraphs = 3, "Rushlight", [subgraph]
    model.buffers = [schema.BufferT()]
    model.operatorCodes = [_code(schema, code) for code in codes]
    subgraph.name = "main"
    subgraph.tensors = [_tensor(schema, tensor, n, model.buffers) for tensor, n in numbers.items()]
    subgraph.inputs = [numbers[tensor] for tensor in graph.inputs]
    subgraph.outputs = [numbers[tensor] for tensor in graph.outputs]
    subgraph.operators = [_operator(schema, each, codes, numbers) for each in operators]

    builder = flatbuffers.Builder()
    try:
        builder.Finish(model.Pack(builder), b"TFL3")
    except flatbuffers.builder.BuilderSizeError:
        raise UnsupportedError("The model is too large: a TFLite file holds 2 GB.") from None
    return bytes(builder.Output())


def read_model(data: bytes) -> Any:
    """The file as the schema's `ModelT`."""
    return _schema().ModelT.InitFromPackedBuf(data, 0)


def operator_names(model: Any) -> list[str]:
    """The name of each operator of the main graph, builtin or custom."""
    builtin = {number: name for name, number in vars(_schema().BuiltinOperator).items()}
    names = [
        code.customCode.decode()
        if code.customCode
        else builtin[max(code.builtinCode, code.deprecatedBuiltinCode)]
        for code in model.operatorCodes
    ]
    return [names[each.opcodeIndex] for each in model.subgraphs[0].operators]


def operators_outside(data: bytes, custom: str) -> dict[str, str]:
    """What a vendor's compiler left beside its `custom` operators, by the node that it is from."""
    model = read_model(data)
    graph = model.subgraphs[0]
    return {
        source_of(graph.tensors[each.outputs[0]].name.decode()): name
        for each, name in zip(graph.operators, operator_names(model), strict=True)
        if name != custom
    }


def source_of(tensor_name: str) -> str:
    return tensor_name.partition(":")[0]


class _AlignedBuffer:
    """Microcontrollers read weights in place, and the generated class aligns them to 4 only."""

    def __init__(self, schema: Any, data: np.ndarray) -> None:
        self._buffer = schema.BufferT()
        self._buffer.data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(ALIGNMENT, len(self._buffer.data))
        return self._buffer.Pack(builder)


def _code(schema: Any, name: str) -> Any:
    code = schema.OperatorCodeT()
    code.builtinCode = getattr(schema.BuiltinOperator, name)
    code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_SHORT_CODE)
    return code


def _tensor(schema: Any, tensor: Tensor, number: int, buffers: list[Any]) -> Any:
    written = schema.TensorT()
    written.name = f"{tensor.name}:{number}"
    written.shape, written.hasRank = list(tensor.shape), True
    written.type = getattr(schema.TensorType, tensor.dtype.upper())
    if tensor.data is not None:
        written.buffer = len(buffers)
        buffers.append(_AlignedBuffer(schema, tensor.data))
    if given := tensor.quantization:
        written.quantization = parameters = schema.QuantizationParametersT()
        parameters.scale = np.array(given.scales, np.float32)
        parameters.zeroPoint = np.full(len(given.scales), given.zero, np.int64)
        parameters.quantizedDimension = given.axis
    return written


def _operator(schema: Any, given: Operator, codes: list[str], numbers: dict[Tensor, int]) -> Any:
    written = schema.OperatorT()
    written.opcodeIndex = codes.index(given.code)
    written.inputs = [numbers[tensor] if tensor else -1 for tensor in given.inputs]
    written.outputs = [numbers[given.output]]
    table = _OPTIONS.get(given.code, given.code.title().replace("_", "")) + "Options"
    if given.options or hasattr(schema.BuiltinOptions, table):
        written.builtinOptionsType = getattr(schema.BuiltinOptions, table)
        written.builtinOptions = options = getattr(schema, table + "T")()
        for name, value in given.options.items():
            if name == "fusedActivationFunction":
                value = getattr(schema.ActivationFunctionType, value)
            setattr(options, name, value)
    return written
