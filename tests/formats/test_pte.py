import copy
import dataclasses
import struct
from enum import IntEnum

import numpy as np
import pytest
import torch
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.runtime import Runtime, Verification

from rushlight.errors import FormatError, InputError
from rushlight.formats import DataEntry, DataPayload, FlatTensorSerializer, schema
from rushlight.formats.metadata import METADATA_KEY, Extent, InputInfo, Metadata, MethodInfo, Range
from rushlight.formats.pte import ProgramFile, write_program
from rushlight.formats.tables.writer import write_root


def ours(value):
    """Stock's dataclasses as ours."""
    if isinstance(value, IntEnum):
        return getattr(schema, type(value).__name__)(value)
    if isinstance(value, list | tuple):
        return [ours(item) for item in value]
    if type(value).__name__ == "Double":
        return schema.Double(float(value.double_val))
    if dataclasses.is_dataclass(value):
        fields = {name: ours(item) for name, item in vars(value).items()}
        return getattr(schema, type(value).__name__)(**fields)
    return value


def rewrite(stock, program=None, metadata=None, **options):
    """What stock emitted, through our writer."""
    emitted, store = stock._emitter_output, stock._named_data
    payload = DataPayload(list(store.buffers), dict(store.pte_data))
    if metadata:
        payload.named_data[METADATA_KEY] = DataEntry(len(payload.buffers), 1, None)
        payload.buffers.append(metadata.to_bytes())
    states = [buffer.storage for buffer in emitted.mutable_data]
    return bytes(write_program(program or ours(emitted.program), None, states, payload, **options))


def first(plan, kind, test=lambda _: True):
    items = [value.val for value in plan.values]
    items += [instruction.instr_args for instruction in plan.chains[0].instructions]
    return next(item for item in items if isinstance(item, kind) and test(item))


def constant(plan):
    return first(plan, schema.Tensor, lambda t: t.data_buffer_idx and t.sizes == [3, 3])


def state(plan):
    return first(plan, schema.Tensor, lambda t: t.data_buffer_idx and t.allocation_info)


def stored(file, tensor):
    return np.frombuffer(file.tensor_span(tensor).of(file.data), np.float32).tolist()


def some_metadata():
    inputs = [InputInfo("x", [Extent("batch", 1, 0), 3])]
    return Metadata({"forward": MethodInfo(inputs, {"batch": Range(1, 4)}, [])}, {"labels": ["é"]})


@pytest.mark.parametrize("kind", ["portable", "delegated", "external"])
def test_stock_files_read_as_stock_reads_them(kind, request):
    stock = request.getfixturevalue(kind)
    file = ProgramFile(stock.buffer, "stock.pte")
    file.verify()
    assert file.metadata == Metadata()
    emitted = ours(stock._emitter_output.program).execution_plan
    for plan, expected in zip(file.program.execution_plan, emitted, strict=True):
        assert dataclasses.replace(plan, delegates=expected.delegates) == expected


def test_spans_of_tensors(portable, external, eager):
    file = ProgramFile(portable.buffer, "stock.pte")
    plan = file.program.execution_plan[0]
    assert stored(file, constant(plan)) == eager.linear.weight.flatten().tolist()
    assert stored(file, state(plan)) == [5, -1, 3]
    assert file.tensor_span(plan.values[plan.inputs[0]].val) is None

    file = ProgramFile(external.buffer, "stock.pte")
    weight = first(file.program.execution_plan[0], schema.Tensor, lambda t: t.external_key)
    assert file.tensor_span(dataclasses.replace(weight, data_buffer_idx=99)) is None


@pytest.mark.parametrize("extract", [None, True, False])
def test_spans_of_delegates_and_named_data(delegated, extract):
    options = {"extract_delegate_segments": extract, "delegate_alignment": 256}
    data = delegated.buffer if extract is None else rewrite(delegated, **options)
    file = ProgramFile(data, "model.pte")
    spans = [file.delegate_span(item) for item in file.program.execution_plan[0].delegates]
    payloads = delegated._emitter_output.program.backend_delegate_data
    assert spans and [span.of(file.data) for span in spans] == [item.data for item in payloads]
    assert extract is None or all(span.offset % 256 == 0 for span in spans)
    store = delegated._named_data
    named = {key: store.buffers[entry.buffer_index] for key, entry in store.pte_data.items()}
    assert named and {key: span.of(file.data) for key, span in file.named_data.items()} == named


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("portable", {}),
        ("portable", {"segment_alignment": 16, "constant_tensor_alignment": 512}),
        ("delegated", {}),
        ("delegated", {"extract_delegate_segments": False, "delegate_alignment": 64}),
    ],
)
def test_stock_runs_our_files(kind, options, request, eager):
    data = rewrite(request.getfixturevalue(kind), metadata=some_metadata(), **options)
    program = Runtime.get().load_program(data, verification=Verification.InternalConsistency)
    forward = program.load_method("forward")
    for x in torch.randn(4, 3), -torch.ones(2, 3), torch.ones(3, 3):
        torch.testing.assert_close(forward.execute([x])[0], eager(x))
    assert program.load_method("about").execute([]) == [7, "seven", True]
    file = ProgramFile(data, "model.pte")
    file.verify()
    assert file.metadata == some_metadata()


def test_stock_runs_a_file_with_no_data(portable):
    plans = ours(portable._emitter_output.program).execution_plan[1:]
    data = bytes(write_program(schema.Program(0, plans, [], [], [], None)))
    assert Runtime.get().load_program(data).load_method("about").execute([])[0] == 7


def test_stock_deserializes_our_file_as_its_own(portable):
    theirs, mine = (deserialize_pte_binary(d).program for d in (portable.buffer, rewrite(portable)))
    assert mine.execution_plan == theirs.execution_plan
    assert mine.constant_buffer == theirs.constant_buffer


def test_alignments_hold_from_the_start_of_the_file(portable):
    program = ours(portable._emitter_output.program)
    payload = DataPayload([b"x"], {"a": DataEntry(0, 3, None), "b": DataEntry(0, 4096, None)})
    data = write_program(program, named_data=payload, constant_tensor_alignment=1024)
    file = ProgramFile(bytes(data), "model.pte")
    assert file.named_data["a"] == file.named_data["b"]
    assert file.named_data["a"].offset % (3 * 4096) == 0
    assert file.tensor_span(constant(program.execution_plan[0])).offset % 1024 == 0
    with pytest.raises(InputError, match="power of two"):
        write_program(program, constant_tensor_alignment=24)


def test_writing_leaves_the_program_unchanged(delegated):
    program = ours(delegated._emitter_output.program)
    before = copy.deepcopy(program)
    rewrite(delegated, program)
    assert program == before


def test_a_parsed_program_is_not_written_without_its_data(portable):
    with pytest.raises(InputError, match="segments of another file"):
        write_program(ProgramFile(portable.buffer, "stock.pte").program)


def test_inline_constants_of_old_releases(portable, eager):
    program = ours(portable._emitter_output.program)
    file = ProgramFile(write_root(program, b"ET12"), "old.pte")
    weight = constant(file.program.execution_plan[0])
    assert stored(file, weight) == eager.linear.weight.flatten().tolist()
    assert file.tensor_span(weight).offset % 16 == 0


def with_short_header(data):
    return data[:12] + struct.pack("<I", 24) + data[16:32] + b"\xff" * 8 + data[40:]


def test_the_short_header_of_old_releases(portable):
    file = ProgramFile(with_short_header(portable.buffer), "old.pte")
    file.verify()
    assert stored(file, state(file.program.execution_plan[0])) == [5, -1, 3]


@pytest.mark.parametrize("header", [bytes, with_short_header])
def test_every_truncation_is_reported_on_opening(delegated, header):
    data = header(delegated.buffer)
    for size in range(1, len(data)):
        with pytest.raises(FormatError, match=rf"cut\.pte is truncated.* bytes, found {size:,}$"):
            ProgramFile(data[:size], "cut.pte")
    with pytest.raises(FormatError, match=f"expected {len(data):,} bytes"):
        ProgramFile(data[:-1], "cut.pte")


def test_other_kinds_of_file_are_named(portable):
    good = portable.buffer
    program = dataclasses.replace(ours(portable._emitter_output.program), version=1)
    for data, cause in [
        (bytes(FlatTensorSerializer().serialize(DataPayload([], {}))), r"a data file \(\.ptd\)"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(60), "zip archive"),
        (b"abcd\x1b[2J" + bytes(60), r"is not a program.*'\\x1b\[2J', not 'ET12'"),
        (good.replace(b"ET12", b"ET13", 1), "another version"),
        (good.replace(b"eh00", b"eh01", 1), "newer Rushlight"),
        (rewrite(portable, program), "newer Rushlight: it has version 1"),
    ]:
        with pytest.raises(FormatError, match=rf"^odd\.pte .*{cause}"):
            ProgramFile(data, "odd.pte")


def planned(plan):
    return first(plan, schema.Tensor, lambda t: t.allocation_info).allocation_info


def finder(kind):
    return lambda plan: first(plan, kind)


@pytest.mark.parametrize(
    ("find", "field", "value", "cause"),
    [
        (lambda plan: plan, "chains", [], "no chain"),
        (lambda plan: plan, "inputs", [9999], "value 9999"),
        (lambda plan: plan, "outputs", [-1], "value -1"),
        (lambda plan: plan, "non_const_buffer_sizes", [0, -8], "negative size"),
        (constant, "sizes", [3, -3], "negative size"),
        (constant, "sizes", [300, 3], "needs 3,600 bytes"),
        (constant, "sizes", [2**31 - 1] * 2, "too large"),
        (constant, "sizes", [1] * 65, "65 axes"),
        (constant, "dim_order", [1, 1], "no permutation"),
        (constant, "storage_offset", 4, "storage offset"),
        (constant, "shape_dynamism", 2, "no upper bound"),
        (constant, "data_buffer_idx", 99, "constant is number 99"),
        (constant, "extra_tensor_info", schema.ExtraTensorInfo(location=1), "has no name"),
        (state, "data_buffer_idx", 2, "initial state is number 2"),
        (state, "extra_tensor_info", schema.ExtraTensorInfo(1), "group is number 1"),
        (planned, "memory_id", 0, "arena 0"),
        (planned, "memory_id", 2, "arena 2"),
        (planned, "memory_offset_high", 1, "ends at byte 4,294,9"),
        (finder(schema.IntList), "items", [0], "to be Int, not Tensor"),
        (finder(schema.TensorList), "items", [-1], "value -1"),
        (finder(schema.OptionalTensorList), "items", [-2], "value -2"),
        (finder(schema.KernelCall), "op_index", 99, "operator 99"),
        (finder(schema.KernelCall), "args", [9999], "value 9999"),
        (finder(schema.MoveCall), "move_to", 9999, "value 9999"),
        (finder(schema.JumpFalseCall), "destination_instruction", 999, "instruction 999"),
        (finder(schema.JumpFalseCall), "cond_value_index", -1, "value -1"),
        (finder(schema.DelegateCall), "delegate_index", 99, "delegate 99"),
    ],
)
def test_verification_names_the_fault(portable, delegated, find, field, value, cause):
    stock = delegated if field == "delegate_index" else portable
    program = ours(stock._emitter_output.program)
    setattr(find(program.execution_plan[0]), field, value)
    file = ProgramFile(rewrite(stock, program), "bad.pte")
    file.verify("about")
    for name in None, "forward":
        with pytest.raises(FormatError, match=cause) as caught:
            file.verify(name)
        assert "bad.pte" in str(caught.value) and "'forward'" in str(caught.value)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"inputs": []}, "describes 0 inputs"),
        ({"modules": [""]}, "describes 1 instructions"),
        ({"symbols": {}}, "unknown symbol"),
        ({"symbols": {"batch": Range(1, 5)}}, "allows sizes 1 to 5"),
        ({"symbols": {"batch": Range(3, 2)}}, "range 3 to 2"),
        ({"inputs": [InputInfo("x", None)]}, "2 axes"),
        ({"inputs": [InputInfo("x", [4, 2])]}, "size 2 where its tensor has 3"),
        ({"inputs": [InputInfo("x", [Extent("batch", 0, 1), 3])]}, "by 0"),
        ({"inputs": [InputInfo("x", [Extent("batch", 1, -2), 3])]}, "sizes -1 to 2"),
    ],
)
def test_metadata_must_agree_with_the_method(portable, change, cause):
    metadata = some_metadata()
    vars(metadata.methods["forward"]).update(change)
    with pytest.raises(FormatError, match=cause):
        ProgramFile(rewrite(portable, metadata=metadata), "bad.pte").verify()


def test_method_names(portable):
    with pytest.raises(InputError, match=r"no method 'encode'.*'forward'"):
        ProgramFile(portable.buffer, "model.pte").verify("encode")
    program = ours(portable._emitter_output.program)
    program.execution_plan[1].name = "forward"
    with pytest.raises(FormatError, match="two entries named 'forward'"):
        ProgramFile(rewrite(portable, program), "model.pte").verify()


@pytest.mark.parametrize("count", [1000, pytest.param(50_000, marks=pytest.mark.slow)])
def test_damage_is_refused_or_harmless(delegated, damage, count):
    data, refused = rewrite(delegated, metadata=some_metadata()), 0
    for variant in damage(data, len(data), count):
        try:
            file = ProgramFile(variant, "bad.pte")
            file.verify()
        except FormatError as error:
            assert str(error).startswith("bad.pte ")
            refused += 1
            continue
        spans = list(file.named_data.values())
        for plan in file.program.execution_plan:
            spans += map(file.delegate_span, plan.delegates)
            spans += [file.tensor_span(v.val) for v in plan.values if type(v.val) is schema.Tensor]
        assert all(0 <= span.offset <= span.end <= len(data) for span in spans if span)
    assert count / 4 < refused < count
