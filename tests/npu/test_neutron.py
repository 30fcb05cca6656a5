"""The Neutron backend, without NXP's converter and with a mock of it."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from npu import mock_converter, tools
from torch import nn

import rushlight
from rushlight.backends import nxp
from rushlight.backends.nxp import host, vendor
from rushlight.backends.nxp.payload import graph_as_body, write_header
from rushlight.errors import ExportError, UnsupportedError
from rushlight.exir import to_edge_transform_and_lower


@pytest.fixture(autouse=True)
def no_real_converter():
    if vendor.installed_package():
        pytest.skip("NXP's converter is installed")


def only_delegate(module, shape):
    manager = nxp.to_quantized_edge_program(module.eval(), shape)
    assert len(tools.delegates(manager)) == 1
    delegate = manager.exported_program().graph_module.lowered_module_0
    assert delegate.backend_id == "NeutronTFLiteBackend"
    assert all(delegate.processed_bytes[16:18])
    inputs = tools.random_integers(delegate.original_module)
    (ours,) = host.load(delegate.processed_bytes, delegate.compile_specs)(*map(np.asarray, inputs))
    (theirs,) = delegate.original_module.module()(*inputs)
    assert ours.dtype == np.int8
    assert np.abs(ours - theirs.int().numpy()).max() <= 1
    return manager, delegate.processed_bytes[:16], tools.operators(delegate.processed_bytes[16:])


def test_a_convolution_is_one_operator_between_channels_last_tensors():
    _, header, found = only_delegate(nn.Conv2d(4, 8, 3, stride=2, bias=False), (1, 4, 32, 32))
    assert header == bytes([1, 1, 1, 1]) + bytes(12)
    assert found == ["CONV_2D"]


def test_a_linear_layer_has_no_layout_and_softmax_stays_on_the_cpu():
    manager, header, found = only_delegate(nn.Sequential(nn.Linear(12, 10), nn.Softmax(1)), (1, 12))
    assert header == bytes([1, 1, 0, 0]) + bytes(12)
    assert found == ["FULLY_CONNECTED"]
    assert "CPU: 1 softmax in 1: Neutron has no SOFTMAX" in manager.delegation["forward"].lines()


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(4, 64, 2), nn.Linear(1024, 10)

    def forward(self, x):
        return self.linear(self.conv(x).reshape(1, 1024)).softmax(1)


def test_flattening_permutes_the_weights_and_not_the_picture():
    _, header, found = only_delegate(Classifier(), (1, 4, 5, 5))
    assert header == bytes([1, 1, 1, 0]) + bytes(12)
    assert found == ["CONV_2D", "RESHAPE", "FULLY_CONNECTED"]


@pytest.mark.parametrize("backend", ["neutron", "neutron-1.0", "neutron-1.1"])
def test_export_says_that_the_file_is_not_for_a_board_and_it_runs_here(backend):
    with pytest.warns(UserWarning, match="eiq-neutron-sdk.*not on a board"):
        program = tools.export_int8(nn.Conv2d(2, 3, 2), (1, 2, 4, 5), backend)
    x = torch.randn(1, 2, 4, 5)
    expected = program.exported_program().module()(x)
    torch.testing.assert_close(rushlight.load(program.buffer)(x), expected, atol=0.03, rtol=0)


def test_the_three_headers():
    flags = b"\1\0", b"\1"
    assert write_header("0.7", *flags) == bytes([2, 1, 1, 0, 1]).ljust(16, b"\0")
    later = bytes([2, 1, 2, 1, 0, 1, 0, 1, 0]).ljust(16, b"\0")
    assert write_header("1.0", *flags) == write_header("1.1", *flags) == later
    # The version's byte is what takes this one past a block.
    assert [len(write_header(form, bytes(5), bytes(2))) for form in ("0.7", "1.1")] == [16, 32]
    with pytest.raises(UnsupportedError, match="at most 255"):
        write_header("0.7", bytes(256), b"\0")


def test_the_body_keeps_its_identifier():
    body = graph_as_body(struct.pack("<I", 28) + b"TFL3" + b"rest")
    assert body[:8] == struct.pack("<I", 284) + b"TFL3"


def test_what_needs_the_converter_says_so():
    with pytest.raises(UnsupportedError, match=r"'imxrt9000' is unknown.*'imxrt700'"):
        nxp.to_quantized_edge_program(nn.Linear(2, 2), (1, 2), target="imxrt9000")
    with pytest.raises(UnsupportedError, match="eiq-neutron-sdk"):
        nxp.NeutronPartitioner(host_graph=False)
    with pytest.raises(UnsupportedError, match=r"no Neutron header '2\.0'"):
        nxp.generate_neutron_compile_spec(header="2.0")


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = nn.Conv2d(2, 3, 2), nn.Linear(5, 36)

    def forward(self, picture, vector):
        return torch.tanh(self.conv(picture).flatten(1) + self.linear(vector))


@pytest.fixture(scope="module")
def two_inputs():
    inputs = torch.randn(1, 2, 4, 5), torch.randn(1, 5)
    return tools.quantized(TwoInputs(), [inputs], nxp.NeutronQuantizer()), inputs


@pytest.fixture
def lower(tmp_path, monkeypatch, two_inputs, no_real_converter):
    (package := tmp_path / "eiq_neutron_sdk").mkdir()
    shutil.copy(Path(mock_converter.__file__), package / "neutron_converter.py")
    monkeypatch.syspath_prepend(tmp_path)

    def lower(target, header, **options):
        specs = nxp.generate_neutron_compile_spec(target, header=header)
        partitioner = nxp.NeutronPartitioner(specs, **options)
        return to_edge_transform_and_lower(two_inputs[0], partitioner=[partitioner])

    return lower


@pytest.mark.parametrize(
    ("target", "form", "header"),
    [
        ("imxrt700", "0.7", [2, 1, 1, 0, 0]),
        ("reversing", "1.0", [2, 1, 2, 0, 1, 0, 1, 0, 0]),
        ("profiling", "1.1", [2, 1, 2, 1, 0, 0, 0, 1, 0, 1]),
    ],
)
def test_with_a_converter_the_body_is_its_three_parts(lower, two_inputs, target, form, header):
    manager = lower(target, form)
    (delegate,) = tools.delegates(manager)
    assert delegate.backend_id == "NeutronBackend"
    parts = zip([bytes(header), *mock_converter.PARTS], (16, 16, 32, 16), strict=True)
    assert delegate.processed_bytes == b"".join(part.ljust(size, b"\0") for part, size in parts)
    assert manager.delegation["forward"].concerns() == []
    program, inputs = two_inputs
    result = rushlight.load(manager.to_executorch().buffer)(*inputs)
    torch.testing.assert_close(result, program.module()(*inputs), atol=0.06, rtol=0)


def test_a_header_too_early_for_the_converter_is_refused(lower):
    with pytest.raises(UnsupportedError, match=r"neutron-1\.0"):
        lower("reversing", "0.7")
    with pytest.raises(UnsupportedError, match=r"neutron-1\.1"):
        lower("profiling", "1.0")


def test_what_the_converter_leaves_out_goes_to_the_cpu_with_that_reason(lower):
    manager = lower("no-tanh", "0.7", host_graph=False)
    (fallback,) = manager.delegation["forward"].fallbacks
    assert (fallback.operator, fallback.reason) == ("tanh", "NXP's converter leaves its TANH out")
    with pytest.raises(UnsupportedError, match="host graph"):
        rushlight.load(manager.to_executorch().buffer)


def test_a_converter_that_exits_gives_an_error(lower):
    with pytest.raises(ExportError, match="'other' with status 1: no target other"):
        lower("other", "0.7")
