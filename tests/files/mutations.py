"""Damages a program: its bytes, or its tables, metadata and delegates one field at a time."""

import dataclasses
import json
import math
import pickle
import struct
from enum import IntEnum

from rushlight.compiler.graph.operators import OPERATORS
from rushlight.compiler.graph.operators.signatures import parameters_of
from rushlight.errors import FormatError
from rushlight.formats import DataEntry, DataPayload, FlatTensorSerializer, schema
from rushlight.formats.cord import Cord
from rushlight.formats.metadata import METADATA_KEY
from rushlight.formats.pte import ProgramFile, write_program
from rushlight.formats.xnnpack.payload import Payload, write_payload

EDGES = [
    0,
    1,
    -1,
    2,
    3,
    -2,
    7,
    64,
    255,
    65536,
    2**31 - 1,
    -(2**31),
    2**32,
    2**62,
    2**63 - 1,
    -(2**63),
]
FLOATS = [0.0, -1.0, 0.5, 1e-300, 1e300, 1e9, -1e9 - 0.5, math.inf, -math.inf, math.nan]
JSON = [None, True, "", "\ud800", 1.5, 10**30, [], {}, [[]], {"symbol": "n"}]
TYPES = [schema.ScalarType(n) for n in (0, 1, 3, 4, 5, 6, 7, 9, 11, 15, 29)]
NAMES = sorted(OPERATORS)


class Unwritable(Exception):
    """A number does not fit its field."""


def damaged_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 4])):
        at = random.randrange(len(data) or 1)
        match random.randrange(8):
            case 0 | 1 if data:
                data[at] ^= 1 << random.randrange(8)
            case 2 | 3 if data:
                data[at] = random.randrange(256)
            case 4 | 5:
                data[at & ~3 : (at & ~3) + 4] = struct.pack("<I", random.choice(EDGES) % 2**32)
            case 6:
                other = random.randrange(len(data) or 1) & ~3
                data[at & ~3 : (at & ~3) + 8] = data[other : other + 8]
            case _:
                del data[at : random.choice([at + 4, None])]
    return bytes(data)


@dataclasses.dataclass
class Parts:
    """A program taken apart, so that it can be changed and written again."""

    program: schema.Program
    constants: list
    initial_states: list
    named: dict
    metadata: dict | None
    graphs: list

    @classmethod
    def of(cls, data):
        file = ProgramFile(data, "seed")
        program, stored, graphs = file.program, ([b""], [b""]), []
        for plan in program.execution_plan:
            for tensor in tensors_of(plan):
                if span := file.tensor_span(tensor):
                    group = stored[tensor.allocation_info is not None]
                    group.append(bytes(span.of(file.data)))
                    tensor.data_buffer_idx = len(group) - 1
            for delegate in plan.delegates:
                graphs.append(Payload(file, file.delegate_span(delegate), 99).graph)
                for value in graphs[-1].values:
                    if hasattr(value.parameters, "start"):
                        value.parameters.start = None
                delegate.processed = schema.BackendDelegateDataReference(
                    schema.DataLocation.INLINE, len(graphs) - 1
                )
        named = {key: bytes(span.of(file.data)) for key, span in file.named_data.items()}
        program = dataclasses.replace(program, segments=[], named_data=None)
        return cls(program, *stored, named, json.loads(named.pop(METADATA_KEY)), graphs)

    @property
    def plan(self):
        return self.program.execution_plan[0]

    @property
    def calls(self):
        return [each.instr_args for each in self.plan.chains[0].instructions]

    def add(self, value):
        self.plan.values.append(schema.EValue(value))
        return len(self.plan.values) - 1

    def written(self):
        named = dict(self.named)
        if self.metadata is not None:
            named[METADATA_KEY] = json.dumps(self.metadata).encode()
        entries = {key: DataEntry(n, 16, None) for n, key in enumerate(named)}
        payloads = (schema.BackendDelegateInlineData(write_payload(each)) for each in self.graphs)
        self.program.backend_delegate_data = list(payloads)
        payload = DataPayload(list(named.values()), entries)
        options = {"extract_delegate_segments": False, "segment_alignment": 16}
        return bytes(
            write_program(self.program, self.constants, self.initial_states, payload, **options)
        )


def tensors_of(plan):
    return [value.val for value in plan.values if isinstance(value.val, schema.Tensor)]


def _places(owner):
    """Each (container, key) under a table, list or dict."""
    if dataclasses.is_dataclass(owner):
        owner = vars(owner)
    if isinstance(owner, dict | list):
        for key in list(owner) if isinstance(owner, dict) else range(len(owner)):
            if owner[key] is not None:
                yield owner, key
                yield from _places(owner[key])


def _changed(value, random):
    match value:
        case bool():
            return not value
        case IntEnum():
            return random.choice(list(type(value)))
        case int():
            return random.choice([value + 1, value - 1, random.randrange(8), random.choice(EDGES)])
        case float():
            return random.choice(FLOATS)
        case str():
            return damaged_bytes(value.encode("utf-8", "replace"), random).decode(
                "utf-8", "replace"
            )
        case list() if value:
            return random.choice([value[1:], value[:-1], value + value[-1:], value[::-1], []])
    return value


def _change_a_field(root, random):
    places = [(o, k) for o, k in _places(root) if not dataclasses.is_dataclass(o[k])]
    if places:
        owner, key = random.choice(places)
        owner[key] = _changed(owner[key], random)


def _any_field(parts, random):
    _change_a_field(parts.plan, random)


def _a_number(parts, random):
    """Strides, paddings, axes, offsets and the like."""
    kinds = schema.Int | schema.Double | schema.Bool | schema.IntList | schema.String
    _change_a_field([v.val for v in parts.plan.values if isinstance(v.val, kinds)], random)


def _an_argument(parts, random):
    calls = [call for call in parts.calls if getattr(call, "args", None)]
    if calls:
        args, count = random.choice(calls).args, len(parts.plan.values)
        new = [
            schema.Null(),
            schema.Int(random.choice(EDGES)),
            schema.Double(random.choice(FLOATS)),
            schema.Bool(True),
            schema.String("floor"),
            schema.IntList([]),
            schema.DoubleList([random.choice(FLOATS)] * 2),
        ]
        number = random.choice([random.randrange(count), parts.add(random.choice(new))])
        args[random.randrange(len(args))] = number


def _takes(name):
    return [kind.name for kind in parameters_of(OPERATORS[name])[1].values()]


_SIGNATURES = {name: _takes(name) for name in NAMES}


def _an_operator(parts, random):
    """Mostly for one that takes as many arguments, which leads to operators that no seed has."""
    if parts.plan.operators:
        operator = random.choice(parts.plan.operators)
        old = _SIGNATURES.get(f"{operator.name}.{operator.overload}", [])
        alike = [name for name, takes in _SIGNATURES.items() if len(takes) == len(old)]
        name = random.choice(alike if alike and random.random() < 0.9 else NAMES)
        operator.name, _, operator.overload = name.partition(".")


def _a_jump(parts, random):
    instructions, count = parts.plan.chains[0].instructions, len(parts.plan.values)
    condition = random.choice([parts.add(schema.Bool(False)), random.randrange(count)])
    calls = [
        schema.JumpFalseCall(condition, random.randrange(len(instructions) + 2)),
        schema.MoveCall(random.randrange(count), random.randrange(count)),
        *random.sample(parts.calls, min(len(instructions), 1)),
    ]
    at = random.randrange(len(instructions) + 1)
    instructions[at : at + random.randrange(2)] = [schema.Instruction(random.choice(calls))]
    parts.metadata = None


def _a_shape(parts, random):
    tensor = random.choice(tensors_of(parts.plan))
    sizes = list(tensor.sizes)
    at = random.randrange(len(sizes) + 1)
    size = random.choice([0, 1, 2, 3, 9, 1000, 2**31 - 1])
    sizes[at : at + random.randrange(2)] = [size] * random.choice([0, 1, 1])
    tensor.sizes, tensor.dim_order = sizes, list(range(len(sizes)))
    if random.random() < 0.2:
        random.shuffle(tensor.dim_order)
    _make_room(parts)


def _the_types(parts, random):
    tensors = tensors_of(parts.plan)
    old, new = random.choice(tensors).scalar_type, random.choice(TYPES)
    for tensor in tensors if random.random() < 0.7 else [random.choice(tensors)]:
        tensor.scalar_type = new if tensor.scalar_type == old else tensor.scalar_type
    _make_room(parts)


def _make_room(parts):
    """So that the verifier passes the change on to the compiler."""
    parts.plan.non_const_buffer_sizes = [0, 2**62, 2**62]
    parts.constants[1:] = [each * 4 for each in parts.constants[1:]]
    parts.metadata = None


def _loosen(parts, random):
    """Let the results, or all tensors, take any shape within wide bounds."""
    inputs = [parts.plan.values[n].val for n in parts.plan.inputs] * (random.random() < 0.8)
    for tensor in tensors_of(parts.plan):
        if tensor.allocation_info and not any(tensor is each for each in inputs):
            tensor.shape_dynamism = schema.TensorShapeDynamism.DYNAMIC_BOUND
            tensor.sizes = [min(size, 99) * 2 + 3 for size in tensor.sizes]
    _make_room(parts)


def _an_address(parts, random):
    places = [each.allocation_info for each in tensors_of(parts.plan) if each.allocation_info]
    if places:
        other = random.choice(places).memory_offset_low
        random.choice(places).memory_offset_low = other + random.choice([0, 0, 1, 4])
        parts.plan.non_const_buffer_sizes = [0, 2**20, 2**20]


def _the_metadata(parts, random):
    if parts.metadata is not None:
        owner, key = random.choice(list(_places(parts.metadata)))
        owner[key] = random.choice([_changed(owner[key], random)] * 2 + [random.choice(JSON)])


def _the_trees(parts, random):
    trees = parts.plan.container_meta_type
    side = random.choice(list(vars(trees)))
    try:
        tree = json.loads(getattr(trees, side))
    except ValueError:
        return
    for owner, key in random.sample(list(_places([tree])), 1):
        owner[key] = random.choice([_changed(owner[key], random), random.choice(JSON)])
    notation = "".join(random.choices(["T2#1#0(", "T1#1(", "D1(", "D0()", "$", "'a':", "7:"], k=5))
    setattr(trees, side, random.choice([json.dumps(tree)] * 3 + [notation]))


def _a_delegate(parts, random):
    graph = random.choice(parts.graphs)
    _change_a_field(random.choice([graph.nodes, graph.nodes, graph.values, graph]), random)


_CHANGES = {
    _any_field: 5,
    _a_number: 6,
    _an_argument: 5,
    _an_operator: 2,
    _a_jump: 2,
    _a_shape: 3,
    _the_types: 1,
    _an_address: 1,
    _the_metadata: 2,
    _the_trees: 1,
}


def damaged_structure(pickled_parts, random):
    parts = pickle.loads(pickled_parts)
    if random.random() < 0.12:
        _loosen(parts, random)
    changes = _CHANGES | {_a_delegate: 40 * bool(parts.graphs)}
    for change in random.choices(list(changes), list(changes.values()), k=random.choice([1, 2, 2])):
        if parts.plan.chains and tensors_of(parts.plan):
            try:
                change(parts, random)
            except (IndexError, AttributeError) as error:  # an earlier change broke what it needs
                raise Unwritable from error
    try:
        return parts.written()
    except (OverflowError, FormatError) as error:
        raise Unwritable from error


def damaged_layouts(data, random):
    """Of a `.ptd`."""
    serializer = FlatTensorSerializer()
    payload = serializer.deserialize(Cord(data))
    key, entry = random.choice(list(payload.named_data.items()))
    if entry.tensor_layout and random.random() < 0.7:
        _change_a_field(entry.tensor_layout, random)
    else:
        payload.buffers[entry.buffer_index] = bytes(random.choice([0, 1, 7, 4096]))
        payload.named_data[key] = dataclasses.replace(entry, tensor_layout=None)
    try:
        return bytes(serializer.serialize(payload))
    except (OverflowError, FormatError) as error:
        raise Unwritable from error
