"""Calls any operator with arguments of the right kinds, but random values, shapes and types."""

import math

from files.building import Builder
from files.mutations import EDGES, FLOATS, NAMES

from rushlight.compiler.graph.operators import OPERATORS
from rushlight.compiler.graph.operators.signatures import parameters_of
from rushlight.formats import schema
from rushlight.formats.scalar_types import dtype_named

_TYPES = ["float32"] * 4 + ["float16", "float64", "int64", "int32", "int8", "uint8", "bool"]
_TYPES += ["complex64", "uint64", "bfloat16"]
_WORDS = ["none", "tanh", "floor", "sum", "amax", "mean", "left", "U", "SYMMETRIC", "ASYMMETRIC"]


def invented_call(random):
    b, name = Builder(), random.choice(NAMES)
    usual_type, side = random.choice(_TYPES), random.choice([1, 2, 2, 3])
    usual_shape = [side] * random.choice([0, 1, 2, 2, 3, 4, 4])

    def tensor():
        dtype = usual_type if random.random() < 0.7 else random.choice(_TYPES)
        shape = usual_shape
        if random.random() < 0.3:
            shape = random.choices([0, 1, side, side, 5], k=random.randrange(5))
        if random.random() < 0.15:
            ones = [random.choice([0, 1, 1, 99])] * 625
            return b.tensor(*shape, dtype=dtype_named(dtype), stored=ones)
        return b.input(*shape, dtype=dtype_named(dtype), varies=random.random() < 0.15)

    def integer():
        return random.choice([0, 1, 1, -1, 2, side, random.randrange(12), random.choice(EDGES)])

    def argument(kind):
        if kind.startswith("a list, each "):
            item = kind.removeprefix("a list, each ")
            if item.endswith(" or None") and "tensor" not in item and random.random() < 0.3:
                return None
            item = item.removesuffix(" or None")
            items = [argument(item) for _ in range(random.choice([0, 1, 2, 2, len(usual_shape)]))]
            if "tensor" in item:
                return schema.TensorList(items)
            if "number" in item:
                return schema.DoubleList([random.choice([0.5, 2.0, *FLOATS])] * len(items))
            return [1 if each is None else each for each in items]
        choices = kind.split(" or ")
        match random.choice([choices[0], *choices]):
            case "a tensor":
                return tensor()
            case "a size":
                return b.item(b.input(1, dtype="int64"))
            case "a computed number":
                return b.item(b.input(1), 0.0)
            case "a fixed number":
                return random.choice([1.0, 0.5, 2, random.choice(FLOATS), random.choice(EDGES)])
            case "a fixed bool":
                return random.random() < 0.5
            case "a string":
                return random.choice(_WORDS)
            case "None" | "anything":
                return None
        return integer()

    signature, kinds = parameters_of(OPERATORS[name])
    arguments = []
    for parameter, kind in kinds.items():
        several = signature.parameters[parameter].kind.name == "VAR_POSITIONAL"
        arguments += [
            argument(kind.name) for _ in range(random.choice([1, 2, 2]) if several else 1)
        ]

    def result():
        rank = max(len(usual_shape) + random.choice([0] * 6 + [-1, 1]), 0)
        return b.tensor(*[40] * rank, dtype=dtype_named(usual_type), varies=True)

    if "list" in str(signature.return_annotation):
        results = [result() for _ in range(random.choice([2, 3]))]
        b.call(name, *arguments, *results, schema.TensorList(results))
    else:
        is_number = name.startswith("executorch_prim") and "view" not in name
        results = [b.call(name, *arguments, 0 if is_number else result())]
    return name, b.program(*results)


def invented_layer(random):
    """A convolution after a ReLU, wide enough for the kernels that real models use."""
    b, groups = Builder(), random.choice([1, 1, 1, 2, 32])
    shape = [1, 32, *random.choices([1, 5, 12, 17], k=2)]
    filters = [32, 32 // groups, *random.choice([(1, 1), (3, 3), (3, 3), (2, 5)])]
    varies = random.random() < 0.15

    def option(usual):
        return [random.choice([*usual * 3, abs(random.choice(EDGES[:-3]))]) for _ in range(2)]

    x = b.call("relu.out", b.input(*shape, varies=varies), b.tensor(*shape, varies=varies))
    weight = b.tensor(*filters, stored=[1] * math.prod(filters))
    options = option([1, 1, 2]), option([0, 1, 1]), option([1, 1, 1]), random.random() < 0.15
    result = b.tensor(1, 1024, 99, 99, varies=True)
    return "a layer", b.program(
        b.call("convolution.out", x, weight, None, *options, option([0]), groups, result)
    )
