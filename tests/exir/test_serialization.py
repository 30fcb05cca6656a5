import copy
import dataclasses
import io
import subprocess
import sys

import pytest
import torch
from exir.support import Stock, assert_same, exported, read
from torch import nn

import rushlight
from rushlight.errors import ExportError, FileError
from rushlight.exir import EmitterOutput, ExecutorchBackendConfig, serialize_for_executorch, to_edge
from rushlight.formats import (
    Cord,
    DataEntry,
    DataSerializer,
    NamedDataStoreOutput,
    TensorLayout,
    schema,
)
from rushlight.formats.ptd import DataFile
from rushlight.formats.pte import ProgramFile

X = torch.linspace(-1, 1, 6).reshape(2, 3)
EXTERNAL = ExecutorchBackendConfig(external_constants=True)


class Recorder(DataSerializer):
    def __init__(self):
        self.payloads = []

    def serialize(self, data):
        self.payloads.append(data)
        return Cord(b"file %d" % len(self.payloads))

    def deserialize(self, blob):
        raise NotImplementedError


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.Hardswish(), nn.Linear(4, 2))


def edge_of(model, x=X):
    return to_edge(torch.export.export(model, (x,)))


def keys_of(path):
    return set(DataFile(path.read_bytes(), path.name).entries)


def empty_output(buffers=(), tags=None):
    program = schema.Program(0, [], [], [], [], schema.SubsegmentOffsets(0, []))
    return EmitterOutput(program, {}, {}, {}, None, list(buffers), tags)


def test_the_emitters_output_has_executorchs_fields():
    from executorch.exir.emit import EmitterOutput as Theirs

    theirs = [field.name for field in dataclasses.fields(Theirs)]
    assert [field.name for field in dataclasses.fields(EmitterOutput)][: len(theirs)] == theirs


@pytest.mark.parametrize(
    "store", [None, NamedDataStoreOutput([b"in"], {"k": DataEntry(0, 1, None)}, {})]
)
def test_the_serializer_is_not_called_when_nothing_is_external(store):
    recorder = Recorder()
    pte, files = serialize_for_executorch(
        empty_output(), ExecutorchBackendConfig(), recorder, store
    )
    assert isinstance(pte, Cord) and files == {} and recorder.payloads == []
    assert list(ProgramFile(bytes(pte), "").named_data) == (["k"] if store else [])


def test_each_tag_gets_one_payload_with_only_its_buffers_each_once():
    output = empty_output([b"e0", b"e1", b"e2"], {"a": {"x": 2, "y": 0, "z": 2}, "b": {"w": 1}})
    store = NamedDataStoreOutput(
        [b"inside", b"s1", b"s2"],
        {"in": DataEntry(0, 1, None)},
        {
            "a": {"p": DataEntry(2, 64, None), "q": DataEntry(2, 1, None)},
            "c": {"r": DataEntry(1, 1, None)},
        },
    )
    recorder, before = Recorder(), copy.deepcopy((output, store))
    _, files = serialize_for_executorch(output, ExecutorchBackendConfig(), recorder, store)

    assert {tag: bytes(file) for tag, file in files.items()} == {
        "a": b"file 1",
        "b": b"file 2",
        "c": b"file 3",
    }
    assert [payload.buffers for payload in recorder.payloads] == [
        [b"e2", b"e0", b"s2"],
        [b"e1"],
        [b"s1"],
    ]
    entries = recorder.payloads[0].named_data
    assert {key: e.buffer_index for key, e in entries.items()} == {
        "x": 0,
        "y": 1,
        "z": 0,
        "p": 2,
        "q": 2,
    }
    assert entries["p"].alignment == 64
    assert (output, store) == before


def test_bytes_move_as_given_with_the_programs_layouts():
    output = edge_of(nn.Linear(3, 4, bias=False)).to_executorch(EXTERNAL)._emitter_output
    assert output.external_constant_map == {"_default_external_constant": {"weight": 0}}
    output.external_constant_buffer[0] = b"short"
    serialize_for_executorch(output, EXTERNAL, recorder := Recorder(), None)
    (payload,) = recorder.payloads
    assert payload.buffers == [b"short"]
    assert payload.named_data["weight"].tensor_layout == TensorLayout(
        schema.ScalarType.FLOAT, [4, 3], [0, 1]
    )


def test_one_key_cannot_name_two_things():
    store = NamedDataStoreOutput([b"other"], {}, {"a": {"x": DataEntry(0, 1, None)}})
    with pytest.raises(ExportError, match="'x'"):
        serialize_for_executorch(
            empty_output([b"one"], {"a": {"x": 0}}), EXTERNAL, Recorder(), store
        )


def test_every_way_of_writing_gives_the_same_bytes(model, tmp_path):
    program = edge_of(model).to_executorch(ExecutorchBackendConfig(segment_alignment=4096))
    program.save(tmp_path / "m.pte")
    program.write_to_file(file := io.BytesIO())
    assert (tmp_path / "m.pte").read_bytes() == file.getvalue() == program.buffer
    assert all(span.offset % 4096 == 0 for span in read(program).named_data.values())


def test_external_weights_run_on_stock(model, tmp_path):
    program = rushlight.export(model, (X,))
    program.save(tmp_path / "m.pte", external_weights=True)
    pte = (tmp_path / "m.pte").read_bytes()
    assert keys_of(tmp_path / "m.ptd") == set(model.state_dict())
    assert model[0].weight.detach().numpy().tobytes() not in pte
    assert_same(Stock(pte, data=str(tmp_path / "m.ptd"))(X), model(X))
    assert_same(Stock(program)(X), model(X))


def test_state_stays_inside_and_namesakes_stay_apart(tmp_path):
    def function(self, x):
        return self.total.add_(x * self.scale) + 0

    methods = {n: exported(function, X, scale=X + i, total=X * i) for i, n in enumerate("ab")}
    rushlight.export(methods).save(tmp_path / "m.pte", external_weights=True)
    assert keys_of(tmp_path / "m.ptd") == {"scale", "b.scale"}
    stock = Stock((tmp_path / "m.pte").read_bytes(), data=str(tmp_path / "m.ptd"))
    assert_same([stock(X, method="a"), stock(X, method="b")], [X * X, X + X * (X + 1)])


def test_several_programs_share_one_data_file(model, tmp_path):
    edge_of(model).to_executorch(EXTERNAL).write_tensor_data_to_file(tmp_path)
    data, x = str(tmp_path / "_default_external_constant.ptd"), torch.randn(5, 3)
    assert_same(Stock(edge_of(model, x).to_executorch(EXTERNAL), data)(x), model(x))
    assert_same(Stock(edge_of(model[:1]).to_executorch(EXTERNAL), data)(X), model[:1](X))


def test_a_function_chooses_each_constants_file(model, tmp_path):
    def tag(node):
        return {"p_0_weight": "first", "p_2_weight": "second.ptd"}.get(node.name)

    program = edge_of(model).to_executorch(ExecutorchBackendConfig(external_constants=tag))
    program.write_tensor_data_to_file(tmp_path)
    files = {path.name: keys_of(path) for path in tmp_path.iterdir()}
    assert files == {"first.ptd": {"0.weight"}, "second.ptd": {"2.weight"}}
    assert len(read(program).program.constant_segment.offsets) > 2


def test_a_failed_save_leaves_the_folder_as_it_was(model, tmp_path):
    program = rushlight.export(model, (X,))
    (tmp_path / "m.pte").mkdir()
    (tmp_path / "m.ptd").write_bytes(b"old")
    with pytest.raises(FileError, match=r"m\.pte"):
        program.save(tmp_path / "m.pte", external_weights=True)
    with pytest.raises(FileError, match="both the program and its weights"):
        program.save(tmp_path / "m.ptd", external_weights=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.ptd", "m.pte"]
    assert (tmp_path / "m.ptd").read_bytes() == b"old"


MEASURE = """
import resource, sys, torch, rushlight
peak = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
x = torch.ones(1, 4096)
rushlight.export(torch.nn.Linear(4096, 1), (x,))
model = torch.nn.Sequential(*[torch.nn.Linear(4096, 4096) for _ in range(int(sys.argv[2]))])
before = peak()
program = rushlight.export(model, (x,), verify=sys.argv[3] == 'True')
program.save(sys.argv[1])
program.save(sys.argv[1], external_weights=True)
print((peak() - before) / sum(p.nbytes for p in model.parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory as Linux reports it")
@pytest.mark.parametrize("layers", [2, pytest.param(48, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("verify", "copies"), [(False, 0), (True, 1)])
def test_only_the_check_copies_the_weights(layers, verify, copies, tmp_path):
    arguments = str(tmp_path / "m.pte"), str(layers), str(verify)
    measured = subprocess.run(
        [sys.executable, "-c", MEASURE, *arguments], capture_output=True, check=True
    )
    assert float(measured.stdout) < copies + (0.75 if verify else 0.25)
