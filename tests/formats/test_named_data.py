import io
import random
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from executorch.exir._serialize._named_data_store import NamedDataStore as StockStore

from rushlight.errors import InputError
from rushlight.formats import (
    Cord,
    DataEntry,
    DataPayload,
    FlatTensorSerializer,
    NamedDataStore,
    TensorLayout,
    schema,
)
from rushlight.formats.files import map_file, write_atomically
from rushlight.formats.ptd import DataFile
from rushlight.formats.pte import ProgramFile, write_program


def test_a_cord_joins_any_contiguous_buffers():
    cord = Cord(b"ab")
    for piece in (
        bytearray(b"c"),
        Cord(b"de"),
        np.zeros((0, 2)),
        np.ones((1, 1), ml_dtypes.bfloat16),
    ):
        cord.append(piece)
    cord.append(cord)
    file = io.BytesIO()
    cord.write_to_file(file)
    assert bytes(cord) == file.getvalue() == b"abcde\x80\x3f" * 2
    assert (len(cord), len(Cord()), bytes(Cord())) == (14, 0, b"")


def test_a_cord_borrows_buffers_but_not_later_additions():
    data = np.zeros(2, np.uint8)
    inner = Cord(data)
    outer = Cord(inner)
    inner.append(b"x")
    data[0] = 1
    assert bytes(outer) == b"\1\0"


@pytest.mark.parametrize("data", ["text", 3, np.zeros(4)[::2], np.zeros((2, 3)).T])
def test_a_cord_refuses_anything_else(data):
    with pytest.raises(TypeError, match="contiguous bytes"):
        Cord(data)


def summary(store):
    def entries(mapping):
        return {
            key: (
                item.buffer_index,
                item.alignment,
                item.tensor_layout and vars(item.tensor_layout),
            )
            for key, item in mapping.items()
        }

    output = store.get_named_data_store_output()
    external = {tag: entries(mapping) for tag, mapping in output.external_data.items()}
    return output.buffers, entries(output.pte_data), external


@pytest.mark.parametrize("seed", range(20))
def test_the_store_behaves_as_executorchs(seed):
    generator = random.Random(seed)
    alike = [bytes(100) + bytes([middle]) + bytes(100) for middle in range(3)]
    tensors = [
        torch.randn(1, 2, 3, 4).to(memory_format=torch.channels_last),
        torch.randn(2, 1, 3, 4).to(memory_format=torch.channels_last),
        torch.randn(2, 3).bfloat16(),
        torch.tensor(True),
    ]
    stores = [(NamedDataStore(), StockStore()) for _ in range(2)]
    for number, pair in enumerate(stores):
        for _ in range(15):
            key = generator.randrange(10)
            data, tag = (
                generator.choice([b"", *alike, *tensors]),
                generator.choice([None, "a", "b"]),
            )
            arguments, refused = (f"{number}.{key}", data, key + 1, tag), []
            for store in pair:
                try:
                    store.add_named_data(*arguments)
                except ValueError:
                    refused.append(store)
            assert len(refused) != 1
    for target, source in zip(*stores, strict=True):
        target.merge_named_data_store(source.get_named_data_store_output())
    assert summary(stores[0][0]) == summary(stores[0][1])


def test_a_repeated_key_suits_both_alignments():
    store = NamedDataStore()
    store.add_named_data("key", b"data", 4)
    earlier = store.get_named_data_store_output()
    store.add_named_data("key", bytearray(b"data"), 6)
    assert store.get_named_data_store_output().pte_data == {"key": DataEntry(0, 12, None)}
    assert earlier.pte_data == {"key": DataEntry(0, 4, None)}


def test_a_view_stores_only_its_own_elements():
    whole = torch.randn(3, 2, 4, 5).to(memory_format=torch.channels_last)
    store = NamedDataStore()
    store.add_named_data("part", whole[1:])
    assert store.buffers == [whole[1:].permute(0, 2, 3, 1).numpy().tobytes()]


def test_conflicts_are_refused_and_change_nothing():
    store, other = NamedDataStore(), NamedDataStore()
    store.add_named_data("key", torch.ones(2, 3))
    other.add_named_data("fine", b"fine")
    other.add_named_data("key", b"other", external_tag="weights")
    before = summary(store)
    layout = TensorLayout(schema.ScalarType.INT, [2], [0])
    for attempt, cause in [
        (lambda: store.add_named_data("key", torch.zeros(2, 3)), "'key' already names different"),
        (lambda: store.add_named_data("key", torch.ones(3, 2)), r"float32\[2, 3\], not"),
        (lambda: store.add_named_data("new", b"x", alignment=0), "must be positive"),
        (lambda: store.add_named_data("new", torch.ones(4)[::2]), "not contiguous"),
        (lambda: store.add_named_data("new", torch.ones(2), tensor_layout=layout), "given layout"),
        (lambda: store.merge_named_data_store(other.get_named_data_store_output()), "'key'"),
    ]:
        with pytest.raises(InputError, match=cause):
            attempt()
        assert summary(store) == before


@pytest.mark.parametrize("size", [2**24, pytest.param(3 * 2**30, marks=pytest.mark.slow)])
def test_saving_copies_no_weights(size, tmp_path):
    weight = np.zeros(size // 4, np.float32)
    weight[-1] = 7
    program = schema.Program(0, [], [], [], [], schema.SubsegmentOffsets(0, []))
    write_program(program)  # so that imports are not counted
    tracemalloc.start()
    store = NamedDataStore()
    for key in "weight", "tied", "weight":
        store.add_named_data(key, torch.from_numpy(weight))
    payload = DataPayload(store.buffers, store.pte_data)
    write_atomically(tmp_path / "model", FlatTensorSerializer().serialize(payload), sync=False)
    span = DataFile(map_file(tmp_path / "model"), "model").entries["tied"].span
    write_atomically(tmp_path / "model", write_program(program, None, None, payload), sync=False)
    file = ProgramFile(map_file(tmp_path / "model"), "model")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "model").unlink()
    assert peak < 2**21 and len(store.buffers) == 1
    assert span.size == size
    assert np.frombuffer(file.named_data["tied"].of(file.data), np.float32)[-1] == 7
