"""What `run` and `bench` share: choosing a method and matching files to its inputs."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rushlight.cli.files import read_inputs
from rushlight.errors import InputError

if TYPE_CHECKING:
    from rushlight.runtime import Model


def choose_method(model: "Model", name: str | None) -> str:
    """The method that was asked for, else the only one, else forward."""
    names = list(model.methods)
    if name is None:
        name = names[0] if len(names) == 1 else "forward"
    if name not in names:
        raise InputError(f"there is no method {name!r}; --method takes one of: {', '.join(names)}")
    return name


def read_arguments(
    ports: Sequence[Any], paths: Sequence[Path], properties: Mapping[str, Any]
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
