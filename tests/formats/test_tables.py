import dataclasses
import json
import math
import random
import struct
import subprocess
from dataclasses import dataclass
from enum import IntEnum
from importlib.resources import files
from typing import Annotated

import executorch.exir.schema as stock_schema
import flatbuffers
import numpy as np
import pytest
from executorch.exir.tensor import get_scalar_type

from rushlight.errors import FormatError, UnsupportedError
from rushlight.formats import schema
from rushlight.formats.scalar_types import ScalarType, numpy_dtype, scalar_type
from rushlight.formats.tables.declaration import Int32, Kind, Width, fields_of
from rushlight.formats.tables.reader import read_root
from rushlight.formats.tables.writer import write_root


def read(table, data):
    return read_root(table, memoryview(data), "some.pte")


def random_number(generator, code):
    if code == "?":
        return generator.random() < 0.5
    if code == "d":
        return generator.choice([0.0, -1.5, 1e9])
    bits = 8 * struct.calcsize(code)
    low = -(2 ** (bits - 1)) if code.islower() else 0
    return generator.choice([0, 1, low, low + 2**bits - 1])


def random_field(generator, field):
    length = generator.choice([0, 1, 2, 5])
    if field.optional and generator.random() < 0.3:
        return None
    match field.kind:
        case Kind.NUMBER if field.target is ScalarType:  # the .fbs has no complex types
            return generator.choice([ScalarType.BYTE, ScalarType.BFLOAT16, ScalarType.UINT64])
        case Kind.NUMBER if field.target:
            return generator.choice(list(field.target))
        case Kind.NUMBER:
            return random_number(generator, field.code)
        case Kind.NUMBERS:
            return [random_number(generator, field.code) for _ in range(length)]
        case Kind.STRING:
            return "".join(generator.choices('a é"字', k=length))
        case Kind.TABLE:
            return random_table(generator, field.target)
        case Kind.TABLES:
            return [random_table(generator, field.target) for _ in range(length)]
        case Kind.UNION:
            return random_table(generator, generator.choice(field.target))
    return generator.randbytes(length)


def random_table(generator, table):
    return table(*(random_field(generator, field) for field in fields_of(table)))


def as_json(value):
    """The value as flatc prints it."""
    if isinstance(value, IntEnum):
        return value.name
    if isinstance(value, list | bytes):
        return [as_json(item) for item in value]
    if not dataclasses.is_dataclass(value):
        return value
    table = {name: as_json(item) for name, item in vars(value).items() if item is not None}
    unions = [name for name in ("val", "instr_args") if name in table]
    return {f"{name}_type": type(getattr(value, name)).__name__ for name in unions} | table


def test_names_and_fields_are_executorchs():
    for name, theirs in vars(stock_schema).items():
        if dataclasses.is_dataclass(theirs):
            ours, expected = (
                [(field.name, field.default) for field in dataclasses.fields(table)]
                for table in (getattr(schema, name), theirs)
            )
            assert ours == expected
        elif isinstance(theirs, type) and issubclass(theirs, IntEnum):
            assert getattr(schema, name, IntEnum).__members__ == theirs.__members__


@pytest.mark.parametrize("seed", range(40))
def test_round_trip(seed):
    program = random_table(random.Random(seed), schema.Program)
    assert read(schema.Program, write_root(program, b"ET12")) == program


def test_every_slot_and_width_agrees_with_flatc(tmp_path):
    generator = random.Random(0)
    program = random_table(generator, schema.Program)
    program.execution_plan = [random_table(generator, schema.ExecutionPlan) for _ in range(80)]
    stock = files("executorch")
    flatc = [stock / "data/bin/flatc", "-o", tmp_path, "--strict-json", "--defaults-json"]
    definition = stock / "schema/program.fbs"

    (tmp_path / "ours.pte").write_bytes(write_root(program, b"ET12"))
    subprocess.run([*flatc, "--json", definition, "--", tmp_path / "ours.pte"], check=True)
    assert json.loads((tmp_path / "ours.json").read_bytes()) == as_json(program)

    (tmp_path / "theirs.json").write_text(json.dumps(as_json(program)))
    subprocess.run([*flatc, "--binary", definition, tmp_path / "theirs.json"], check=True)
    assert read(schema.Program, (tmp_path / "theirs.pte").read_bytes()) == program


@pytest.mark.parametrize("number", [-0.0, math.inf, -math.inf, math.nan, 5e-324])
def test_doubles_keep_their_bits(number):
    result = read(schema.Double, write_root(schema.Double(number), b"ET12")).double_val
    assert struct.pack("d", result) == struct.pack("d", number)


def test_defaults_and_wide_enums():
    class Wide(IntEnum):
        NONE = 0
        BIG = 300

    @dataclass
    class Options:
        kind: Annotated[Wide, Width("h")]
        count: Int32 = 7

    assert read(Options, write_root(schema.Null(), b"TEST")) == Options(Wide.NONE, 7)
    assert read(Options, write_root(Options(Wide.BIG, 0), b"TEST")) == Options(Wide.BIG, 0)


@pytest.mark.parametrize(
    ("table", "field"),
    [
        (schema.Int(2**63), "Int.int_val"),
        (schema.Int(1.5), "Int.int_val"),
        (schema.KernelCall(0, [2**31]), "KernelCall.args"),
        (schema.EValue(3), "EValue.val"),
        (schema.String(None), "String.string_val"),
        (schema.String("\ud800"), "String.string_val"),
    ],
)
def test_a_value_that_does_not_fit_is_refused(table, field):
    with pytest.raises(FormatError, match=field):
        write_root(table, b"ET12")


def test_unknown_types_are_named():
    with pytest.raises(FormatError, match=r"newer.*location has the unknown type 9"):
        table = schema.BackendDelegateDataReference
        read(table, write_root(table(9, 0), b"ET12"))


def test_shared_offsets_cannot_multiply_the_work():
    builder = flatbuffers.Builder()

    def repeat(child, slot):
        builder.StartVector(4, 2000, 4)
        for _ in range(2000):
            builder.PrependUOffsetTRelative(child)
        vector = builder.EndVector()
        builder.StartObject(slot + 1)
        builder.PrependUOffsetTRelativeSlot(slot, vector, 0)
        return builder.EndObject()

    builder.StartObject(0)
    frame = builder.EndObject()
    builder.Finish(repeat(repeat(repeat(repeat(frame, 0), 3), 5), 1))  # 2000 ** 4 frames
    with pytest.raises(FormatError, match=r"some\.pte is damaged.*same bytes"):
        read(schema.Program, builder.Output())


def test_scalar_types_match_executorchs():
    for member in ScalarType:
        dtype = numpy_dtype(member)
        if member.name[0] != "Q" and member is not ScalarType.BITS16:
            assert scalar_type(dtype) is member
        try:
            theirs = get_scalar_type(member)
        except KeyError, RuntimeError:
            continue
        assert dtype.itemsize == theirs.itemsize
        assert str(theirs) == f"torch.{dtype.name}" or scalar_type(dtype) is not member
    for dtype in ">f4", "U3", object:
        with pytest.raises(UnsupportedError):
            scalar_type(np.dtype(dtype))
