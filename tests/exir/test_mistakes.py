"""An argument of the wrong kind is refused by name."""

import io
import re
from dataclasses import replace

import pytest
import torch
from exir.test_delegation import Takes, X, aten
from torch import nn

from rushlight import training
from rushlight.errors import InputError
from rushlight.exir import (
    EdgeCompileConfig,
    ExecutorchBackendConfig,
    ExportPass,
    serialize_for_executorch,
    to_edge,
    to_edge_transform_and_lower,
)
from rushlight.exir.backend import (
    CompileSpec,
    DelegationSpec,
    LoweredBackendModule,
    Partitioner,
    PartitionResult,
    PreprocessResult,
    to_backend,
)
from rushlight.formats import DataEntry, FlatTensorSerializer, NamedDataStore, NamedDataStoreOutput
from rushlight.formats.files import map_file
from rushlight.runtime import Runtime
from rushlight.runtime.memory import MemoryManager, parse_tensor
from rushlight.runtime.tensor import make_tensor


class Returns(Partitioner):
    def __init__(self, spec):
        super().__init__()
        self.returned = spec

    def partition(self, exported_program):
        return self.returned and PartitionResult(exported_program, {"a": self.returned})


def refused(message, function, *args, **kwargs):
    with pytest.raises(InputError, match=re.escape(message)):
        function(*args, **kwargs)


@pytest.fixture(scope="module")
def traced():
    return torch.export.export(nn.Linear(3, 2), (X,))


@pytest.fixture(scope="module")
def edge(traced):
    return to_edge(traced)


@pytest.fixture(scope="module")
def program(edge):
    return edge.to_executorch()


@pytest.mark.parametrize("path", [None, io.BytesIO(), 3, ["m.pte"]])
def test_paths(program, path):
    for function in (program.save, program.write_tensor_data_to_file, map_file):
        refused("must be a str or a Path", function, path)
    refused("must be a str or a Path", program.save, path, external_weights=True)


def test_open_files(program, tmp_path):
    path = tmp_path / "m.pte"
    with path.open("w") as text, path.open("rb") as read_only:
        for file in (str(path), path, None, text, read_only):
            refused('mode "wb"', program.write_to_file, file)
    with path.open("wb") as closed:
        pass
    refused('mode "wb"', program.write_to_file, closed)


def test_configs(traced, edge):
    refused("an EdgeCompileConfig, not dict", to_edge, traced, compile_config={"a": 1})
    refused("an EdgeCompileConfig", edge.transform, [], ExecutorchBackendConfig())
    refused("constant_methods must be a dict", to_edge, traced, EdgeCompileConfig())
    refused("an ExecutorchBackendConfig", edge.to_executorch, EdgeCompileConfig())
    refused("not the class", edge.to_executorch, ExecutorchBackendConfig)
    refused("segment_alignment must be an integer", ExecutorchBackendConfig, segment_alignment="8")
    refused("preserve_ops[0]", EdgeCompileConfig, preserve_ops=[torch.ops.aten.linear])


def test_passes(traced, edge):
    refused("passes must be a list", edge.transform, None)
    refused("passes[0] must be callable", edge.transform, [None])
    refused("not the class", edge.transform, [ExportPass])
    partitioner = Takes(aten.addmm.default)
    for passes in (partitioner, [partitioner], {"forward": [partitioner]}):
        refused("Takes is a partitioner", to_edge_transform_and_lower, traced, passes)
    refused("is a partitioner", edge.to_executorch, ExecutorchBackendConfig(passes=[partitioner]))


def test_partitioners(traced, edge):
    for partitioner in ([Takes], Takes):
        refused("not the class", to_edge_transform_and_lower, traced, partitioner=partitioner)
    refused("a Partitioner, not list", edge.to_backend, [Takes()])
    refused("a PartitionResult", edge.to_backend, Returns(None))
    refused("a DelegationSpec, not str", edge.to_backend, Returns("Listing"))


@pytest.mark.parametrize("spec", [("a", b"1"), CompileSpec("a", "1"), CompileSpec(b"a", b"1")])
def test_compile_specs(edge, spec):
    refused("CompileSpec", to_backend, "Listing", edge.exported_program(), [spec])
    refused("CompileSpec", edge.to_backend, Returns(DelegationSpec("Listing", [spec])))
    refused("CompileSpec", LoweredBackendModule, None, "Listing", b"", [spec])
    refused("CompileSpec", PreprocessResult, compile_specs=[spec])


def test_a_backends_result():
    for data in ("abc", 3, None):
        refused("processed_bytes must be bytes", PreprocessResult, data)
    refused("a NamedDataStoreOutput", PreprocessResult, data_store_output=NamedDataStore())


@pytest.mark.parametrize("index", [-1, 1])
def test_buffer_indices(program, index):
    output, options = program._emitter_output, (ExecutorchBackendConfig(), FlatTensorSerializer())
    entries, message = {"a": DataEntry(index, 1, None)}, f"'a' names buffer {index}, of 1"
    for inside, outside in ((entries, {}), ({}, {"tag": entries})):
        store = NamedDataStoreOutput([b"1"], inside, outside)
        refused(message, serialize_for_executorch, output, *options, store)
        refused(message, NamedDataStore().merge_named_data_store, store)
    moved = replace(
        output, external_constant_buffer=[b"1"], external_constant_map={"tag": {"a": index}}
    )
    refused(message, serialize_for_executorch, moved, *options)
    refused("an EmitterOutput", serialize_for_executorch, output.program, *options)


def test_tensors_and_memory(program):
    loaded = Runtime.get().load_program(program.buffer)
    value = loaded.schema.execution_plan[0].values[0]
    for sizes in (100, bytearray(100)):
        refused("sizes must be a list", MemoryManager, sizes)
    refused("an EValue's val", parse_tensor, loaded, None, value)
    refused("a loaded Program", parse_tensor, loaded.schema, None, value.val)
    refused("a MemoryManager", parse_tensor, loaded, [100], value.val)
    refused("dynamism must be a TensorShapeDynamism, not 9", make_tensor, [1], dynamism=9)
    refused("dtype must be a ScalarType, not 99", make_tensor, [1], dtype=99)
    refused("deleter must be callable", make_tensor, [1], deleter=3)


def test_optimizers():
    program = training.export(nn.Linear(3, 3), (X, X + 1), loss=nn.functional.mse_loss)
    module = training.load(program.buffer)
    for optimizer in (training.SGD, training.AdamW):
        refused("pass the module", optimizer, module.named_parameters(), 0.1)
        refused("lr must be a number, not str", optimizer, module, lr="1")
        changed = optimizer(module)
        changed.lr = "1"
        refused("lr must be a number", changed.step)
    for betas in (0.9, (0.9,), ("0.9", 0.9)):
        refused("betas", training.AdamW, module, betas=betas)
