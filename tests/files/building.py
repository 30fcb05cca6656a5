"""Writes programs by hand, such as no exporter would."""

import math

import numpy as np

from rushlight.formats import schema
from rushlight.formats.pte import write_program
from rushlight.formats.scalar_types import scalar_type

_NUMBERS = {bool: schema.Bool, int: schema.Int, float: schema.Double, str: schema.String}


class Value(int):
    """A value's number, as opposed to an integer argument."""


class Builder:
    def __init__(self):
        self.values, self.calls, self.operators, self.inputs = [], [], [], []
        self.constants, self.end, self.trees = [b""], 0, ("", "")

    def value(self, given):
        if isinstance(given, Value):
            return given
        if isinstance(given, list):
            given = schema.IntList([self.value(item) for item in given])
        elif given is None:
            given = schema.Null()
        elif type(given) in _NUMBERS:
            given = _NUMBERS[type(given)](given)
        self.values.append(schema.EValue(given))
        return Value(len(self.values) - 1)

    def tensor(self, *sizes, dtype="float32", varies=False, stored=None):
        """Planned at an address of its own, which is odd."""
        place = schema.AllocationDetails(1, self.end % 2**32 + 1, self.end >> 32)
        self.end += math.prod(sizes) * 8 + 8
        if stored is not None:
            place = None
            self.constants.append(np.asarray(stored, dtype).tobytes())
        index, order = (len(self.constants) - 1) * (place is None), list(range(len(sizes)))
        dynamism = schema.TensorShapeDynamism(varies)
        kind = scalar_type(dtype)
        return self.value(
            schema.Tensor(kind, 0, list(sizes), order, False, 0, index, place, dynamism)
        )

    def input(self, *sizes, **options):
        self.inputs.append(self.tensor(*sizes, **options))
        return self.inputs[-1]

    def call(self, name, *arguments):
        """The last argument is the result."""
        base, _, overload = name.partition(".")
        self.operators.append(schema.Operator(base if "::" in base else f"aten::{base}", overload))
        numbers = [self.value(each) for each in arguments]
        is_tensor = isinstance(self.values[numbers[-1]].val, schema.Tensor)
        self.calls.append(
            schema.KernelCall(len(self.operators) - 1, numbers + numbers[-1:] * is_tensor)
        )
        return numbers[-1]

    def number(self, name, *operands):
        return self.call(f"executorch_prim::{name}.Scalar", *operands, 0)

    def item(self, tensor, kind=0):
        return self.call("_local_scalar_dense", tensor, kind)

    def jump(self, unless, destination):
        self.calls.append(schema.JumpFalseCall(self.value(unless), destination))

    def program(self, *outputs):
        chain = schema.Chain([], [], [schema.Instruction(call) for call in self.calls], None)
        plan = schema.ExecutionPlan(
            "forward",
            schema.ContainerMetadata(*self.trees),
            *(self.values, self.inputs, list(outputs), [chain], self.operators, []),
            [0, self.end + 1],
        )
        program = schema.Program(0, [plan], [], [], [], schema.SubsegmentOffsets(0, []))
        return bytes(write_program(program, self.constants))
