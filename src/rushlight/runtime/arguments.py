"""From whatever a caller passes to the row-major arrays that generated code takes, and back."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from rushlight.compiler.artifact import Port, Signature
from rushlight.errors import FormatError, InputError
from rushlight.formats.arrays import borrow_array, is_array
from rushlight.formats.scalar_types import dtype_named
from rushlight.runtime.machine import require_memory
from rushlight.runtime.trees import LEAF, Tree, parse_tree


class Parameters:
    """A method's top-level parameters, each of which may be given by position or by name."""

    def __init__(self, signature: Signature, method: str) -> None:
        self._method, ports = method, signature.inputs
        positional, named = Tree(tuple, (LEAF,) * len(ports)), Tree(dict)
        if signature.input_tree:
            tree = parse_tree(signature.input_tree, f"the inputs of {method!r}")
            if len(tree.children) != 2 or tree.leaves != len(ports):
                raise FormatError(f"the structure of the inputs of {method!r} is damaged")
            positional, named = tree.children
        self._trees: dict[str, Tree] = {}
        self._fixed: dict[str, Any] = {}
        first = 0
        keys = [None] * len(positional.children) + list(named.keys)
        for tree, key in zip(positional.children + named.children, keys, strict=False):
            # A port's name is the parameter's, followed by the path into any container.
            name = key if isinstance(key, str) else ""
            name = name or (re.split(r"[\[.]", ports[first].name)[0] if tree.leaves else "")
            name = f"argument {len(self._trees)}" if not name or name in self._trees else name
            self._trees[name] = tree
            if tree is LEAF and ports[first].dtype is None:
                self._fixed[name] = ports[first].value
            first += tree.leaves
        self.are_arrays = not self._fixed and all(tree is LEAF for tree in self._trees.values())

    def flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        takes = f"{self._method} takes ({', '.join(self._trees)})"
        if len(args) > len(self._trees):
            raise InputError(f"{takes}, but was given {len(args)} arguments")
        given = dict(zip(self._trees, args, strict=False))
        for name in kwargs:
            if name in given or name not in self._trees:
                raise InputError(
                    f"{takes}; {name!r} is {'repeated' if name in given else 'unknown'}"
                )
        given = self._fixed | given | kwargs
        if missing := [name for name in self._trees if name not in given]:
            raise InputError(f"{takes}; {missing[0]!r} is missing")
        return [
            leaf for name, tree in self._trees.items() for leaf in tree.flatten(given[name], name)
        ]


def check_fixed(port: Port, value: Any) -> None:
    both_nan = port.value != port.value and value != value
    if (is_array(value) and np.ndim(value)) or not (both_nan or value == port.value):
        given = "a tensor" if is_array(value) else repr(value)
        raise InputError(
            f"input {port.name!r} was fixed to {port.value!r} at export, but is {given}"
        )


def as_array(port: Port, value: Any) -> np.ndarray:
    dtype = dtype_named(port.dtype or "")
    if is_array(value) or isinstance(value, np.generic):
        array = borrow_array(value)
    elif isinstance(value, int | float):
        array = _from_number(port, value, dtype)
    else:
        raise InputError(f"input {port.name!r} must be a tensor, not {type(value).__name__}")
    if array.dtype is not dtype and array.dtype.name != dtype.name:  # names are slow to get
        raise InputError(f"input {port.name!r} must be {dtype}, but is {array.dtype.name}")
    sizes = zip(array.shape, port.shape, port.size_slots, strict=False)
    if array.ndim != len(port.shape) or any(a != b for a, b, slot in sizes if slot is None):
        raise InputError(
            f"input {port.name!r} must have the shape {describe_shape(port)}, "
            f"but has {list(array.shape)}"
        )
    if not array.flags.c_contiguous:  # A broadcast array may be far larger than its memory.
        require_memory(array.nbytes, f"a row-major copy of input {port.name!r}")
    return np.require(array, dtype, ("C", "ALIGNED", "ENSUREARRAY")).view(dtype)


def _from_number(port: Port, number: float, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b" and not isinstance(number, bool):
        raise InputError(f"input {port.name!r} must be bool, but is {number!r}")
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if isinstance(number, float) or not limits.min <= number <= limits.max:
            raise InputError(f"input {port.name!r} must be {dtype}, but is {number!r}")
    if isinstance(number, int) and abs(number) > sys.float_info.max:
        raise InputError(f"input {port.name!r} is too large for {dtype}")
    return np.array(number, dtype)


def describe_shape(port: Port) -> str:
    pairs = zip(port.minimum, port.shape, strict=True)
    return f"[{', '.join(str(high) if low == high else f'{low}..{high}' for low, high in pairs)}]"


def any_from_torch(values: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any(isinstance(value, torch.Tensor) for value in values)


def plain_tensors(values: Sequence[Any]) -> list[np.ndarray] | None:
    """The values as arrays, if all are ordinary torch tensors of types that NumPy has."""
    tensor, arrays = getattr(sys.modules.get("torch"), "Tensor", None), []
    for value in values:
        if type(value) is not tensor or not value.is_cpu:
            return None
        try:
            arrays.append((value.detach() if value.requires_grad else value).numpy())
        except TypeError, RuntimeError:
            return None
    return arrays


def to_torch(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    torch = sys.modules["torch"]
    if value.dtype.kind == "V" and value.dtype.name == "bfloat16":
        return torch.from_numpy(value.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(value)
