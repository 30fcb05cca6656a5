"""A file holds the weights that were exported, or is not written."""

import io
import pickle

import pytest
import torch
from exir.support import Lambda, assert_same
from torch import nn

import rushlight
from rushlight.backends import tflite
from rushlight.backends.xnnpack import XnnpackPartitioner
from rushlight.errors import ExportError
from rushlight.exir import ExecutorchBackendConfig, graphs, to_edge, tracing
from rushlight.exir.backend import (
    BackendDetails,
    LoweredBackendModule,
    PreprocessResult,
    to_backend,
)
from rushlight.formats import NamedDataStore
from rushlight.quantization import quantize

X = torch.linspace(-1, 1, 8).reshape(2, 4)


def layer():
    return nn.Linear(4, 4).eval()


def swap(model):
    for parameter in model.parameters():
        parameter.data.copy_(parameter.flip(0))


def in_inference_mode(model):
    with torch.inference_mode():
        model.weight.neg_()


CHANGES = {
    "data": swap,
    "one element through NumPy": lambda model: model.weight.detach().numpy().put(9, 1),
    "load_state_dict": lambda model: model.load_state_dict(layer().state_dict()),
    "inference mode": in_inference_mode,
    "shared memory": nn.Module.share_memory,
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_writes_weights_that_changed_since_the_export(change, tmp_path):
    with torch.inference_mode(change == "inference mode"):
        model = layer().requires_grad_(False)
    program = rushlight.export(model, (X,))
    CHANGES[change](model)
    for write in (
        lambda: program.save(tmp_path / "m.pte"),
        lambda: program.save(tmp_path / "m.pte", external_weights=True),
        lambda: program.write_to_file(io.BytesIO()),
        lambda: program.write_tensor_data_to_file(tmp_path),
        lambda: program.buffer,
    ):
        with pytest.raises(ExportError, match="weight has changed since the export"):
            write()
    assert not list(tmp_path.iterdir())


def test_weights_that_were_put_back_replaced_or_copied_are_saved_as_exported():
    model = layer()
    expected, program = model(X), rushlight.export(model, (X,))
    delegated = rushlight.export(model, (X,), backend="xnnpack")
    converted = tflite.export(model, (X,))
    flatbuffer = bytes(converted.buffer)
    swap(model)
    assert_same(rushlight.load(delegated.buffer)(X), expected)
    assert converted.buffer == flatbuffer
    swap(model)
    model.weight.data = torch.zeros(4, 4)
    assert_same(rushlight.load(program.buffer)(X), expected)


def test_a_quantized_program_is_never_a_mixture():
    model = layer()
    program = rushlight.export(model, (X,), quantize="int8", calibration=[X])
    methods, _ = quantize({"forward": torch.export.export(model, (X,))}, "int8-dynamic")
    swap(model)
    for finish in (lambda: program.buffer, lambda: to_edge(methods).to_executorch()):
        with pytest.raises(ExportError, match="bias has changed"):
            finish()


@pytest.mark.parametrize("change", [swap, lambda m: setattr(m.weight, "data", torch.ones(4, 4))])
def test_no_stage_takes_weights_that_changed_since_the_one_before(change):
    model = layer()
    traced = torch.export.export(model, (X,))
    edge = to_edge(traced)
    change(model)
    for stage in (
        edge.to_executorch,
        lambda: edge.to_executorch(ExecutorchBackendConfig(external_constants=True)),
        lambda: edge.transform([]).to_executorch(),
        lambda: edge.to_backend(XnnpackPartitioner()),
    ):
        with pytest.raises(ExportError, match="weight has changed"):
            stage()
    assert_same(rushlight.load(to_edge(traced).to_executorch().buffer)(X), model(X))


def test_a_training_program_starts_from_the_exported_weights():
    model = Lambda(lambda m, x: m.layer(x).square().mean(), layer=layer())
    expected = model(X)
    edge = to_edge(tracing.add_backward_pass(torch.export.export(model, (X,))))
    program = edge.to_executorch()
    swap(model)
    assert_same(rushlight.load(program.buffer)(X), expected)
    with pytest.raises(ExportError, match="has changed"):
        edge.to_executorch()


class BorrowingBackend(BackendDetails):
    @staticmethod
    def preprocess(edge_program, compile_specs):
        _, bias = graphs.constants_of(edge_program).values()
        store = NamedDataStore()
        store.add_named_data("bias", bias)
        return PreprocessResult(data_store_output=store.get_named_data_store_output())


def test_a_delegate_that_borrows_is_checked_too():
    model = layer()
    edge = to_edge(torch.export.export(model, (X,))).exported_program()
    lowered = to_backend("BorrowingBackend", edge, [])
    assert model.bias.detach().numpy().tobytes() in lowered.buffer()
    model.bias.data.neg_()
    with pytest.raises(ExportError, match="The data of BorrowingBackend has changed"):
        lowered.buffer()


def test_a_delegate_that_borrows_can_be_pickled():
    store = NamedDataStore()
    store.add_named_data("x", X)
    lowered = LoweredBackendModule(None, "Any", b"", [], store.get_named_data_store_output())
    restored = pickle.loads(pickle.dumps(lowered))
    assert restored.named_data_store_output.buffers == [X.numpy().tobytes()]
