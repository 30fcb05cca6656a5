import dataclasses
import random
import struct
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from executorch.exir._serialize._cord import Cord as StockCord
from executorch.extension.flat_tensor.serialize import serialize as stock
from executorch.extension.pybindings.portable_lib import _load_for_executorch

from rushlight.errors import FormatError, InputError
from rushlight.formats import (
    Cord,
    DataEntry,
    DataPayload,
    FlatTensorConfig,
    FlatTensorSerializer,
    TensorLayout,
    schema,
)
from rushlight.formats.files import write_atomically
from rushlight.formats.ptd import DataFile
from rushlight.formats.pte import ProgramFile
from rushlight.formats.schema import ScalarType
from rushlight.formats.tables.declaration import Int32, UInt8, UInt32, UInt64
from rushlight.formats.tables.writer import write_root

LAYOUT = TensorLayout(ScalarType.FLOAT, [2, 3], [1, 0])
PAYLOAD = DataPayload(
    [b"w" * 24, b"unused", b"opaque", b"b" * 24],
    {
        "weight": DataEntry(0, 1, LAYOUT),
        "tied": DataEntry(0, 1, LAYOUT),
        "blob": DataEntry(2, 1, None),
        "bias": DataEntry(3, 1, LAYOUT),
    },
)


def span_of(file, tensor):
    return file.tensor_span(tensor.external_key, tensor.tensor_layout)


def serialize(payload, **config):
    return bytes(FlatTensorSerializer(FlatTensorConfig(**config)).serialize(payload))


def contents(payload):
    return {
        key: (payload.buffers[item.buffer_index], item.tensor_layout and vars(item.tensor_layout))
        for key, item in payload.named_data.items()
    }


def test_stock_reads_ours_and_we_read_stocks():
    read_by_stock = stock.FlatTensorSerializer().deserialize(StockCord(serialize(PAYLOAD)))
    assert contents(read_by_stock) == contents(PAYLOAD)
    assert len(read_by_stock.buffers) == 3
    written_by_stock = bytes(stock.FlatTensorSerializer().serialize(read_by_stock))
    read_by_us = FlatTensorSerializer().deserialize(Cord(written_by_stock))
    assert contents(read_by_us) == contents(PAYLOAD)
    assert len(read_by_us.buffers) == 3


def test_stock_runs_with_our_weights(external, eager, tmp_path):
    (theirs,) = external._tensor_data.values()
    payload = FlatTensorSerializer().deserialize(Cord(bytes(theirs)))
    write_atomically(tmp_path / "model.ptd", FlatTensorSerializer().serialize(payload))
    write_atomically(tmp_path / "model.pte", external.buffer)
    module = _load_for_executorch(str(tmp_path / "model.pte"), str(tmp_path / "model.ptd"))
    x = torch.randn(3, 3)
    torch.testing.assert_close(module.forward([x])[0], eager(x))


def test_a_programs_tensor_is_found_and_checked(external, eager):
    (theirs,) = external._tensor_data.values()
    file = DataFile(bytes(theirs), "model.ptd")
    values = ProgramFile(external.buffer, "model.pte").program.execution_plan[0].values
    weight = next(v.val for v in values if getattr(v.val, "external_key", "") == "linear.weight")
    stored = np.frombuffer(span_of(file, weight).of(file.data), np.float32)
    assert stored.tolist() == eager.linear.weight.flatten().tolist()
    for change in {"sizes": [9, 1]}, {"dim_order": [1, 0]}, {"scalar_type": ScalarType.INT}:
        with pytest.raises(FormatError, match=r"model\.ptd.*'linear\.weight' is float32\[3, 3\]"):
            span_of(file, dataclasses.replace(weight, **change))
    with pytest.raises(FormatError, match=r"other\.ptd has no tensor 'linear\.weight'"):
        span_of(DataFile(serialize(PAYLOAD), "other.ptd"), weight)


@pytest.mark.parametrize("seed", range(30))
def test_round_trip_and_alignment(seed):
    generator = random.Random(seed)
    buffers = [generator.randbytes(generator.choice([0, 1, 130])) for _ in range(4)]
    entries = {
        f"key {number}": DataEntry(generator.randrange(4), generator.choice([1, 3, 512]), None)
        for number in range(generator.randrange(7))
    }
    payload, alignment = DataPayload(buffers, entries), generator.choice([1, 16, 128])
    data = serialize(payload, segment_alignment=alignment)
    assert contents(FlatTensorSerializer().deserialize(Cord(data))) == contents(payload)
    for key, (span, _) in DataFile(data, "model.ptd").entries.items():
        assert span.offset % alignment == span.offset % entries[key].alignment == 0


def test_sizes_are_checked_on_loading_only():
    payload = DataPayload([b"short"], {"weight": DataEntry(0, 1, LAYOUT)})
    data = serialize(payload)
    assert contents(FlatTensorSerializer().deserialize(Cord(data))) == contents(payload)
    with pytest.raises(FormatError, match=r"model\.ptd.*'weight'.*needs 24 bytes, found 5"):
        DataFile(data, "model.ptd")


def test_a_key_must_name_a_buffer():
    with pytest.raises(InputError, match="'weight' names buffer -1"):
        serialize(DataPayload([b"x"], {"weight": DataEntry(-1, 1, None)}))


def test_truncation_names_the_first_tensor_cut_off():
    data = serialize(PAYLOAD)
    entries = DataFile(data, "model.ptd").entries
    for size in range(1, len(data)):
        with pytest.raises(FormatError, match=rf"cut\.ptd is truncated.*found {size}\b") as caught:
            DataFile(data[:size], "cut.ptd")
        if size >= entries["weight"].span.offset:
            key = next(key for key in entries if entries[key].span.end > size)
            assert f"expected {len(data)} bytes" in str(caught.value)
            assert str(caught.value).endswith(f"cut off is {key!r}")


def test_a_program_is_not_data(portable):
    with pytest.raises(FormatError, match=r"model\.pte is a program \(\.pte\), not a data file"):
        DataFile(portable.buffer, "model.pte")


@dataclass
class OldTensor:
    name: str
    scalar_type: ScalarType
    sizes: list[Int32]
    dim_order: list[UInt8]
    segment_index: UInt32
    offset: UInt64


@dataclass
class OldRoot:
    version: UInt32
    tensor_alignment: UInt32
    tensors: list[OldTensor]
    segments: list[schema.DataSegment]
    named_data: list[schema.NamedData]


def file_of_06(version=0, offset=32):
    tensors = [OldTensor("weight", ScalarType.FLOAT, [2, 3], [1, 0], 0, offset)]
    segments = [schema.DataSegment(0, 56), schema.DataSegment(56, 6)]
    tables = write_root(
        OldRoot(version, 16, tensors, segments, [schema.NamedData("b", 1)]), b"FT01"
    )
    root = int.from_bytes(tables[:4], "little") + 48
    header = struct.pack("<I4s4sIQQQQ8x", root, b"FT01", b"FH01", 40, 48, len(tables), 512, 62)
    return (header + tables[8:]).ljust(512 + 32, b"\0") + b"w" * 24 + b"opaque"


def test_the_tables_of_release_06():
    file = DataFile(file_of_06(), "old.ptd")
    found = {key: (span.of(file.data), layout) for key, (span, layout) in file.entries.items()}
    assert found == {"weight": (b"w" * 24, LAYOUT), "b": (b"opaque", None)}
    with pytest.raises(FormatError, match="'weight' overruns its segment"):
        DataFile(file_of_06(offset=36), "old.ptd")
    with pytest.raises(FormatError, match="newer Rushlight: it has version 2"):
        DataFile(file_of_06(version=2), "new.ptd")


@pytest.mark.parametrize("make", [lambda: serialize(PAYLOAD), file_of_06])
def test_damage_is_refused_or_harmless(make, damage):
    data, refused = make(), 0
    for variant in damage(data, 300, 1500):
        try:
            entries = DataFile(variant, "bad.ptd").entries
        except FormatError as error:
            assert str(error).startswith("bad.ptd ")
            refused += 1
            continue
        for span, layout in entries.values():
            assert span.end <= len(data) and (layout is None or layout.nbytes <= span.size)
    assert 500 < refused < 1500
