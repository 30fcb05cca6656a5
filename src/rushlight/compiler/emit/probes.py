"""Loops that do nothing but arithmetic, or nothing but read, to find a machine's limits."""

from functools import reduce
from operator import add

import numpy as np

from rushlight.compiler.dtypes import FLOAT32, INT32, INT64
from rushlight.compiler.emit.language.dot import dot, opening, reinterpreted
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value, multiply_add
from rushlight.compiler.emit.objects import new_module, object_code
from rushlight.compiler.target import Dot, Target

READING = "reading"
_STREAMS = 4


def _chains(target: Target) -> int:
    return target.registers * 3 // 4


def _integer_forms(target: Target) -> dict[str, Dot]:
    return {"int8": target.dots[0], "int4": target.nibble_dot or target.dots[0]}


def multiply_adds_per_round(target: Target, arithmetic: str) -> int:
    form = _integer_forms(target).get(arithmetic)
    return _chains(target) * target.lanes * (form.depth if form else 1)


def _finish_with(function: Function, sums: list[Variable]) -> None:
    """Use every sum, so that none is optimised away."""
    function.finish(reduce(add, (each.get() for each in sums)).fold(add).astype(INT64))


def _multiply_integers(function: Function, form: Dot) -> None:
    (rounds,), lanes = function.parameters, function.target.lanes
    seed = rounds.astype(INT32)

    def operand(bits: Value, dtype: str) -> Value:
        return reinterpreted(bits, np.dtype(dtype)).pick(range(lanes // form.rows * form.depth))

    right = operand(seed.broadcast(lanes), form.right)
    chains = range(_chains(function.target))
    sums = [Variable(opening(form, [seed + number] * form.rows, lanes)) for number in chains]
    with function.loop(0, rounds):
        for total in sums:  # Each multiplies its own bits, so no product can leave the loop.
            total.set(dot(form, total.get(), operand(total.get(), form.left), right))
    _finish_with(function, sums)


def compile_probes(target: Target) -> bytes:
    module, lanes = new_module(target), target.lanes

    function = Function(module, target, "float32", 1, public=True)
    (rounds,) = function.parameters
    factor = (1.0 / rounds.astype(FLOAT32)).broadcast(lanes)
    sums = [Variable(factor + float(number)) for number in range(_chains(target))]
    with function.loop(0, rounds):
        for total in sums:
            total.set(multiply_add(total.get(), factor, factor))
    _finish_with(function, sums)

    for name, form in _integer_forms(target).items():
        _multiply_integers(Function(module, target, name, 1, public=True), form)

    # Several streams at once keep more of the memory system busy than one does.
    function = Function(module, target, READING, 3, public=True)
    address, size, rounds = function.parameters
    data, length = Pointer.at(address, FLOAT32), size / (4 * _STREAMS)
    sums = [Variable(function.constant(0, FLOAT32, lanes)) for _ in range(2 * _STREAMS)]
    with function.loop(0, rounds), function.loop(0, length / (2 * lanes)) as step:
        for number, total in enumerate(sums):
            position = length * (number // 2) + (step * 2 + number % 2) * lanes
            total.set(total.get() + (data + position).load(lanes))
    _finish_with(function, sums)
    return object_code(module, target)
