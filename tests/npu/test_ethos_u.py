"""The Ethos-U backend, through the real Vela."""

import struct

import pytest
import torch
from npu import cases, tools
from torch import nn

import rushlight
from rushlight.backends import arm
from rushlight.backends.arm.vela import TARGETS, compile_model
from rushlight.backends.tflite import host
from rushlight.errors import ExportError, UnsupportedError
from rushlight.exir import to_edge_transform_and_lower

FAMILIES = ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"]
OTHERS = [pytest.param(t, marks=pytest.mark.slow) for t in TARGETS if t not in FAMILIES]


def blocks_of(payload):
    blocks, at = {}, 0
    while at < len(payload):
        name, size = struct.unpack_from("<16sI", payload, at)
        assert payload[at + 20 : at + 32] == bytes(12)
        blocks[name.rstrip(b"\0").decode()] = payload[at + 32 : at + 32 + size]
        at += 32 + -(-size // 16) * 16
    assert at == len(payload)
    return blocks


@pytest.fixture(scope="module")
def two_layers():
    module = tools.Branches([(nn.Conv2d(3, 4, 3), (1, 3, 6, 7)), (nn.Linear(5, 2), (1, 5))])
    inputs = module.sample()
    return tools.quantized(module, [inputs], arm.EthosUQuantizer()), inputs


def lower(program, target, **options):
    return to_edge_transform_and_lower(
        program, partitioner=[arm.EthosUPartitioner(target, **options)]
    )


@pytest.mark.parametrize("target", [*FAMILIES, *OTHERS])
def test_the_payload_is_velas_stream_and_the_file_runs_here(two_layers, target):
    program, inputs = two_layers
    manager = lower(program, target)
    (delegate,) = tools.delegates(manager)
    blocks = blocks_of(delegate.processed_bytes)
    assert delegate.backend_id == "EthosUBackend"
    assert list(blocks) == [
        *("vela_bin_stream", "cmd_data", "weight_data", "scratch_size"),
        *("inputs", "outputs", "vela_end_stream"),
    ]
    assert blocks["cmd_data"][:4] in (b"COP1", b"COP2")
    (scratch,) = struct.unpack("<I", blocks["scratch_size"])
    expected = {"inputs": [(1, 3, 6, 7), (1, 1, 1, 5)], "outputs": [(1, 4, 4, 5), (1, 1, 1, 2)]}
    for side, shapes in expected.items():
        assert struct.unpack_from("<i", blocks[side]) == (2,)
        for row, shape in zip(struct.iter_unpack("<9i", blocks[side][4:]), shapes, strict=True):
            assert row[:7] == (1, 1, *shape, 1)
            assert 0 <= row[7] <= scratch - torch.Size(shape).numel()

    (partition,) = manager.delegation["forward"].partitions
    assert partition.estimates["cycles"] > 0
    assert any(unit.endswith("RAM") for unit in partition.estimates)
    results = rushlight.load(manager.to_executorch().buffer)(*inputs)
    torch.testing.assert_close(results, program.module()(*inputs), atol=0.05, rtol=0)


def test_the_ports_are_packed_as_executorch_packs_them(two_layers):
    from executorch.backends.arm.arm_vela import vela_bin_pack_io

    (delegate,) = tools.delegates(lower(two_layers[0], FAMILIES[0]))
    model = host.by_key(delegate.compile_specs)[host.GRAPH]
    arrays = compile_model(model, arm.EthosUCompileSpec(FAMILIES[0]).compiler_flags).arrays
    for side in ("input", "output"):
        assert blocks_of(delegate.processed_bytes)[side + "s"] == vela_bin_pack_io(side, arrays)


def test_a_file_for_the_board_alone_has_the_same_payload_and_no_graph(two_layers):
    full, bare = (lower(two_layers[0], FAMILIES[0], host_graph=each) for each in (True, False))
    assert tools.delegates(full)[0].processed_bytes == tools.delegates(bare)[0].processed_bytes
    assert b"TFL3" in full.to_executorch().buffer
    assert b"TFL3" not in bare.to_executorch().buffer
    with pytest.raises(UnsupportedError, match="--no-host-graph"):
        rushlight.load(bare.to_executorch().buffer)


def test_what_vela_rejects_stays_on_the_cpu_with_velas_reason():
    module = nn.Sequential(nn.Conv2d(2, 3, 1), nn.Upsample(scale_factor=3), nn.Conv2d(3, 2, 1))
    with pytest.warns(UserWarning, match="upsample_nearest2d in 1: Vela: .*scale-factor=3"):
        program = tools.export_int8(module, (1, 2, 4, 4), FAMILIES[0])
    report = program.delegation["forward"]
    assert (len(report.partitions), len(report.fallbacks), report.share) == (2, 1, 1)
    x = torch.randn(1, 2, 4, 4).clamp(-1, 1)
    torch.testing.assert_close(rushlight.load(program.buffer)(x), module(x), atol=0.05, rtol=0)


def test_a_wrong_target_or_setting_is_named(two_layers):
    with pytest.raises(UnsupportedError, match=r"'ethos-u55-100'.*ethos-u55-128"):
        arm.EthosUCompileSpec("ethos-u55-100")
    with pytest.raises(ExportError, match=r"(?s)Vela failed.*Nowhere"):
        lower(two_layers[0], arm.EthosUCompileSpec(FAMILIES[0], memory_mode="Nowhere"))


@pytest.mark.slow
@pytest.mark.parametrize("target", FAMILIES[::2])
def test_every_operator_is_compiled_or_left_with_velas_reason(target):
    module = tools.Branches(list(cases.single_operators(0).values()))
    manager = tools.lowered(module, [module.sample()], arm.EthosUPartitioner(target))
    report = manager.delegation["forward"]
    assert sum(sum(each.operators.values()) for each in report.partitions) > 60
    assert all(each.reason.startswith(("Vela: ", "it shares")) for each in report.fallbacks)
