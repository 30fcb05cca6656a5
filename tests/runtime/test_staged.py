"""`Runtime`, `Program` and `Method`, external weights, and Python between compiled regions."""

import copy
import dataclasses
import io

import numpy as np
import pytest
import torch
from oracle import assert_matches, exported
from torch import nn

import rushlight
from rushlight import runtime
from rushlight.errors import ExecutionError, FileError, FormatError, InputError, UnsupportedError
from rushlight.formats import FlatTensorSerializer, schema
from rushlight.formats.pte import ProgramFile, write_program
from rushlight.runtime import MemoryManager, Runtime, Verification, parse_tensor


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([5.0, -1.0, 3.0]))

    def forward(self, x):
        return self.total.add_(x) * 2, x + 1


@pytest.fixture(scope="module")
def counter():
    return exported(Counter(), torch.ones(3))


ONES = np.ones(3, "f4")


def test_a_program_describes_its_methods_and_executes_flat_lists(counter):
    program = Runtime.get().load_program(io.BytesIO(counter))
    meta = program.metadata("forward")
    assert program.method_names == {"forward"} and isinstance(program.schema, schema.Program)
    assert (meta.name(), meta.num_inputs(), meta.num_outputs()) == ("forward", 1, 2)
    tensor = meta.output_tensor_meta(1)
    assert (tensor.sizes(), tensor.dtype(), tensor.nbytes()) == ((3,), schema.ScalarType.FLOAT, 12)
    assert program.load_method("forward").metadata.num_outputs() == 2
    results = program.load_method("forward").execute([ONES])
    assert [each.tolist() for each in results] == [[12, 0, 8], [2, 2, 2]]
    for ask in (program.load_method, program.metadata):
        with pytest.raises(InputError, match="no method 'backward'"):
            ask("backward")


def test_what_a_method_declares_is_what_executorch_reads(counter):
    from executorch import runtime as stock

    def declared(runtime):
        meta = runtime.get().load_program(counter).metadata("forward")
        tensors = meta.input_tensor_meta(0), meta.attribute_tensor_meta(0)
        facts = [(t.sizes(), int(t.dtype()), t.nbytes(), t.is_memory_planned()) for t in tensors]
        return meta.num_attributes(), facts

    assert declared(Runtime) == declared(stock.Runtime)
    program = Runtime.get().load_program(counter)
    meta, plan = program.metadata("forward"), program.schema.execution_plan[0]
    sizes = map(meta.memory_planned_buffer_size, range(meta.num_memory_planned_buffers()))
    assert list(sizes) == plan.non_const_buffer_sizes[1:] != []
    with pytest.raises(InputError, match="no attribute 1; it has 1"):
        meta.attribute_tensor_meta(1)


def test_the_registries_list_what_can_run(monkeypatch):
    monkeypatch.setattr(runtime.callbacks, "_operators", {})
    backends, operators = Runtime.get().backend_registry, Runtime.get().operator_registry
    assert "XnnpackBackend" in backends.registered_backend_names
    assert backends.is_available("EthosUBackend") and not backends.is_available("CoreMLBackend")
    before = operators.operator_names
    runtime.register_operator("mine::listed", abs)
    assert "aten::add.out" in before and operators.operator_names - before == {"mine::listed"}


def test_a_dump_lists_the_operators_or_the_whole_plan():
    program, texts = rushlight.export(nn.ReLU(), (torch.ones(3),)), [io.StringIO(), io.StringIO()]
    for verbose, text in enumerate(texts):
        program.dump_executorch_program(verbose, text)
    assert all("aten::relu" in text.getvalue() for text in texts)
    assert ["sizes=[3]" in text.getvalue() for text in texts] == [False, True]


def test_state_lies_in_the_memory_manager_where_the_file_planned_it(counter):
    program = Runtime.get().load_program(counter)
    sizes = program.metadata("forward").memory_planned_buffer_sizes()
    managers = [MemoryManager(sizes) for _ in range(2)]
    values = (value.val for value in program.schema.execution_plan[0].values)
    total = next(
        v
        for v in values
        if isinstance(v, schema.Tensor) and v.allocation_info and v.data_buffer_idx
    )
    views = [parse_tensor(program, manager, total).numpy() for manager in managers]
    first, second = (program.load_method("forward", manager) for manager in managers)
    for method in (first, first, second):
        method.execute([ONES])
    assert [view.tolist() for view in views] == [[7, 1, 5], [6, 0, 4]]
    parse_tensor(program, managers[0], total)
    assert first.execute([ONES])[0].tolist() == [12, 0, 8]
    with pytest.raises(InputError, match=r"'total' ends at byte .* which has 4"):
        program.load_method("forward", MemoryManager([4] * len(sizes)))


def test_minimal_verification_puts_off_a_fault_but_never_runs_it():
    program = copy.deepcopy(ProgramFile(exported(torch.relu, torch.ones(3)), "relu").program)
    program.execution_plan[0].chains[0].instructions[0].instr_args.args[0] = 999
    damaged = bytes(write_program(dataclasses.replace(program, segments=[], named_data=None)))
    with pytest.raises(FormatError, match="refers to value 999"):
        Runtime.get().load_program(damaged)
    opened = Runtime.get().load_program(damaged, verification=Verification.Minimal)
    with pytest.raises(FormatError, match="refers to value 999"):
        opened.load_method("forward")
    with pytest.raises(FormatError, match="truncated"):
        Runtime.get().load_program(damaged[:-20], verification=Verification.Minimal)


def save(path, width=4, name="layer"):
    net = nn.Sequential()
    net.add_module(name, nn.Linear(3, width))
    rushlight.export(net, (torch.ones(3),)).save(path, external_weights=True)
    return net(torch.ones(3))


def test_weights_left_from_another_export_are_used_only_when_named(tmp_path):
    old = save(tmp_path / "old.pte")
    save(tmp_path / "a.pte")
    (tmp_path / "old.ptd").replace(tmp_path / "a.ptd")
    with pytest.raises(FormatError, match=r"a\.ptd was saved by another export"):
        rushlight.load(tmp_path / "a.pte")
    assert_matches(rushlight.load(tmp_path / "a.pte", data=tmp_path / "a.ptd")(ONES), old)
    # As training and ExecuTorch write it.
    serializer = FlatTensorSerializer()
    unmarked = serializer.serialize(serializer.deserialize((tmp_path / "a.ptd").read_bytes()))
    (tmp_path / "a.ptd").write_bytes(bytes(unmarked))
    assert_matches(rushlight.load(tmp_path / "a.pte")(ONES), old)


def test_external_weights_are_found_by_stem_or_alone_in_the_folder(tmp_path):
    expected, _ = save(tmp_path / "a.pte"), save(tmp_path / "b.pte")
    assert_matches(rushlight.load(tmp_path / "a.pte")(ONES), expected)
    (tmp_path / "a.ptd").rename(tmp_path / "c.ptd")
    with pytest.raises(FileError, match=r"'layer\.\w+'.*any of b\.ptd, c\.ptd"):
        rushlight.load(tmp_path / "a.pte")
    with pytest.raises(FormatError, match=r"b\.ptd and .*c\.ptd hold different values"):
        rushlight.load(tmp_path / "a.pte", data=[tmp_path / "b.ptd", tmp_path / "c.ptd"])
    (tmp_path / "c.ptd").rename(tmp_path / "c")
    with pytest.raises(FileError, match=r"no .*a\.ptd, and b\.ptd may be only for b\.pte"):
        rushlight.load(tmp_path / "a.pte")
    (tmp_path / "c").rename(tmp_path / "c.ptd")
    with pytest.raises(InputError, match="holds its own weights"):
        rushlight.load(exported(nn.Linear(3, 4), torch.ones(3)), data=tmp_path / "c.ptd")
    (tmp_path / "b.ptd").unlink()
    assert_matches(rushlight.load(tmp_path / "a.pte")(ONES), expected)
    as_bytes = [(tmp_path / name).read_bytes() for name in ("a.pte", "c.ptd")]
    assert_matches(rushlight.load(as_bytes[0], data=as_bytes[1])(ONES), expected)


def test_a_wrong_data_file_is_named_with_the_tensor(tmp_path):
    save(tmp_path / "model.pte"), save(tmp_path / "wider.pte", 5)
    save(tmp_path / "renamed.pte", name="other")
    (tmp_path / "cut.ptd").write_bytes((tmp_path / "model.ptd").read_bytes()[:-4])
    faults = {
        "absent": "No such file",
        "renamed": "not found",
        "wider": "not fit",
        "cut": "truncated",
    }
    for stem, cause in faults.items():
        with pytest.raises(rushlight.Error, match=cause) as caught:
            rushlight.load(tmp_path / "model.pte", data=tmp_path / f"{stem}.ptd")
        assert f"{stem}.ptd" in str(caught.value) and "'layer." in str(caught.value)


@torch.library.custom_op("staged_test::repeat", mutates_args=())
def repeat(x: torch.Tensor, times: int) -> torch.Tensor:
    return x.repeat(times)


repeat.register_fake(lambda x, times: x.new_empty(x.shape[0] * times))


def test_a_custom_operator_runs_between_compiled_regions(monkeypatch):
    monkeypatch.setattr(runtime.callbacks, "_operators", {})
    size = torch.export.Dim("size", min=2, max=9)
    program = exported(lambda x: repeat(x.sin(), 2) + 1, torch.ones(3), dynamic=[{0: size}])
    with pytest.raises(UnsupportedError, match=r"register_operator\('staged_test::repeat'"):
        rushlight.load(program)
    behaviours = [np.tile, lambda x, n: 1 / 0, lambda x, n: x.astype("f8")]
    behaviours += [lambda x, n: None, lambda x, n: model(x), lambda x, n: model.reset(), np.tile]
    runtime.register_operator("staged_test::repeat", lambda *a: behaviours.pop(0)(*a))
    model, x = rushlight.load(program), torch.randn(7)
    assert_matches(model(x), x.sin().repeat(2) + 1)
    messages = ["staged_test::repeat.*division by zero", r"is float64\[7\], but the program"]
    for message in [*messages, "must be an array", *["the model that is calling it"] * 2]:
        with pytest.raises(ExecutionError, match=message):
            model(x)
    assert_matches(model(x[:2]), x[:2].sin().repeat(2) + 1)
