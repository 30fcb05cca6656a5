"""What the commands that call a model share: choosing a method and matching files to its inputs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.cli.files import read_inputs
from rushlight.compiler.artifact import Port
from rushlight.errors import InputError
from rushlight.formats.scalar_types import dtype_named
from rushlight.runtime import Method, Model
from rushlight.runtime.trees import parse_tree


def method_name(names: Collection[str], name: str | None) -> str:
    """The method that was asked for, else the only one, else forward."""
    if name is None:
        name = next(iter(names)) if len(names) == 1 else "forward"
    if name not in names:
        raise InputError(f"there is no method {name!r}; --method takes one of: {', '.join(names)}")
    return name


def choose_method(model: Model, name: str | None) -> Method:
    return model.methods[method_name(model.methods, name)]


def bind(method: Method, arguments: Sequence[Any]) -> Callable[[], Any]:
    """A call on one argument for each port, nested in tuples and dicts as the module took them."""
    if not method.signature.input_tree:
        return partial(method, *arguments)
    tree = parse_tree(method.signature.input_tree, f"the inputs of {method.name!r}")
    args, kwargs = tree.build(iter(arguments))
    return partial(method, *args, **kwargs)


def read_arguments(
    ports: Sequence[Port], paths: Sequence[Path], properties: Mapping[str, Any]
) -> list[Any]:
    """One argument for each port: named arrays go by name, and the others follow in order."""
    given = [item for path in paths for item in read_inputs(path, properties)]
    wanted = [port.name for port in ports if port.dtype is not None]
    takes = f"the model takes {len(wanted)} ({', '.join(wanted)})"
    names = [name for name, _ in given if name is not None]
    for name in names:
        if name not in wanted:
            raise InputError(f"there is no input named {name!r}; {takes}")
        if names.count(name) > 1:
            raise InputError(f"the input {name!r} is given twice")
    if len(given) != len(wanted):
        raise InputError(f"the wrong number of inputs is given ({len(given)}); {takes}")
    rest = (name for name in wanted if name not in names)
    arrays = {next(rest) if name is None else name: array for name, array in given}
    return [port.value if port.dtype is None else arrays[port.name] for port in ports]


def arguments_to_time(
    ports: Sequence[Port], paths: Sequence[Path], properties: Mapping[str, Any]
) -> list[Any]:
    return read_arguments(ports, paths, properties) if paths else [_made_up(p) for p in ports]


def _made_up(port: Port) -> Any:
    """Floats are random. Integers are zero, the one index that every table has."""
    if port.dtype is None:
        return port.value
    dtype = dtype_named(port.dtype)
    if "float" in port.dtype:
        return np.random.default_rng(0).random(port.shape, np.float32).astype(dtype)
    return np.zeros(port.shape, dtype)
