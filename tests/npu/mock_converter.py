"""A mock of the interface of NXP's converter. It compiles nothing: it returns marked bytes.

Tests install it as `eiq_neutron_sdk.neutron_converter`. The target's name picks what it does.
"""

import sys
from types import SimpleNamespace

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

PARTS = [b"microcode", b"weights, which take two blocks", b"kernels"]


def CompilationContext():
    options = SimpleNamespace(minNumOpsPerGraph=2, excludeGraphPasses="")
    return SimpleNamespace(targetOpts=None, compilationOpts=options)


def getNeutronTarget(name):
    if name not in ("imxrt700", "reversing", "profiling", "no-tanh"):
        sys.exit(f"no target {name}")
    return name


def convertModel(values, context):
    assert context.compilationOpts.minNumOpsPerGraph == 1
    assert context.compilationOpts.excludeGraphPasses == "HoistSliceAboveTranspose,MergeTranspose"
    model, target = schema.ModelT.InitFromPackedBuf(bytes(values), 0), context.targetOpts
    graph = model.subgraphs[0]

    def tensor(data=None):
        model.buffers.append(schema.BufferT(data=data and list(data)))
        graph.tensors.append(schema.TensorT(name="added", buffer=len(model.buffers) - 1))
        return len(graph.tensors) - 1

    inputs = list(graph.inputs)[:: -1 if target == "reversing" else 1]
    call = schema.OperatorT(
        opcodeIndex=len(model.operatorCodes),
        inputs=[*inputs, *map(tensor, PARTS)],
        outputs=[*graph.outputs, *(tensor() for _ in range(3 if target == "profiling" else 1))],
    )
    codes = [code.builtinCode for code in model.operatorCodes]
    tanh = [
        each for each in graph.operators if codes[each.opcodeIndex] == schema.BuiltinOperator.TANH
    ]
    graph.operators = [call, *(tanh if target == "no-tanh" else [])]
    model.operatorCodes.append(
        schema.OperatorCodeT(builtinCode=schema.BuiltinOperator.CUSTOM, customCode="NeutronGraph")
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return list(builder.Output())
