"""What a library offers: its functions, their arguments and their statuses, under safe names."""

import math
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from rushlight.compiler.artifact import Artifact, Entry, Port
from rushlight.formats.scalar_types import dtype_named
from rushlight.runtime.trees import Tree, result_tree
from rushlight.standalone.names import Namespace, identifier


class Status(IntEnum):
    OK = 0
    NULL_POINTER = 1
    WRONG_SIZE = 2
    MISALIGNED = 3
    OVERLAP = 4
    NOT_READY = 5
    FAILED = 6
    UNSUPPORTED_CPU = 7
    NO_THREADS = 8


STATUS_TEXT = {
    Status.OK: "success",
    Status.NULL_POINTER: "a pointer is null",
    Status.WRONG_SIZE: "a size or a shape is wrong",
    Status.MISALIGNED: "a buffer is not aligned for its type",
    Status.OVERLAP: "a buffer that is written overlaps another",
    Status.NOT_READY: "the instance was not initialised, or has moved",
    Status.FAILED: "a layer refused a value, such as an index out of range",
    Status.UNSUPPORTED_CPU: "this processor lacks instructions that the library uses: see --cpu",
    Status.NO_THREADS: "the system refused to start a thread",
}

# What the header and the ES module define beside the methods, and what JavaScript gives a meaning.
_RESERVED = """
    init reset seed last_error status status_text instance start_threads stop_threads thread_bytes
    instance_bytes weight_bytes most_threads h then constructor classify
"""
_SUFFIXES = ("", "_bytes", "_count", "_rank", "_shape", "_min_shape", "_max_shape", "_value")


class Argument(NamedTuple):
    """An input or a result."""

    name: str
    """Safe, and starts with `in_` or `out_`."""
    port: Port
    title: str
    """What messages call it."""
    is_output: bool
    is_changed: bool = False
    """It is an input that the method changes in place."""

    @property
    def elements(self) -> int:
        return math.prod(self.port.shape)

    @property
    def itemsize(self) -> int:
        return dtype_named(self.port.dtype or "").itemsize

    @property
    def bytes(self) -> int:
        return self.elements * self.itemsize

    @property
    def varies(self) -> bool:
        return any(self.port.size_slots)

    @property
    def number(self) -> float | None:
        """A fixed value, if source code can spell it as a number."""
        value = self.port.value
        return value + 0 if isinstance(value, int | float) and math.isfinite(value) else None


class Call(NamedTuple):
    """A method. Its function takes each tensor's address, its bytes and, if it varies, a shape."""

    name: str
    original: str
    entry: Entry
    tensors: tuple[Argument, ...]
    """The inputs, and then the results."""
    fixed: tuple[Argument, ...]
    """The Python values that export fixed."""
    unwanted: tuple[Port, ...]
    """Results that only repeat a changed input."""

    @property
    def inputs(self) -> list[Argument]:
        return [each for each in self.tensors if not each.is_output]

    @property
    def outputs(self) -> list[Argument]:
        return [each for each in self.tensors if each.is_output]


class Interface(NamedTuple):
    name: str
    calls: tuple[Call, ...]

    @property
    def argument_bytes(self) -> int:
        return max((sum(each.bytes for each in call.tensors) for call in self.calls), default=0)

    @property
    def main(self) -> Call:
        """The method that examples call."""
        return max(self.calls, key=lambda call: (call.original == "forward", bool(call.tensors)))


def describe(name: str, artifact: Artifact) -> Interface:
    names = Namespace([*_RESERVED.split(), *(status.name for status in Status)])
    # Names that need no change choose first.
    by_right = sorted(artifact.methods, key=lambda each: _method_name(each).lower() != each)
    safe = {method: names.claim(_method_name(method)) for method in by_right}
    calls = (_call(names, safe[each], each, entry) for each, entry in artifact.methods.items())
    return Interface(name, tuple(calls))


def _method_name(original: str) -> str:
    name = identifier(original, "method")
    return f"method_{name}" if name[0].isdigit() else name


def _call(names: Namespace, name: str, original: str, entry: Entry) -> Call:
    def claim(side: str, wanted: str, number: int) -> str:
        return names.claim(f"{side}_{identifier(wanted, str(number))}", f"{name}_", _SUFFIXES)

    signature = entry.signature
    tree, hidden = result_tree(signature, original)
    changed, paths = dict(signature.mutations), list(_paths(tree, ""))
    arguments = [
        Argument(claim("in", port.name, n), port, f"input {port.name!r}", False, n in changed)
        for n, port in enumerate(signature.inputs)
    ]
    for number, port in enumerate(signature.outputs[hidden:]):
        path = paths[number] if number < len(paths) else ""
        title = f"output {path!r}" if path and not path.isdigit() else f"output {number}"
        arguments.append(Argument(claim("out", path, number), port, title, True))
    tensors = tuple(each for each in arguments if each.port.dtype is not None)
    fixed = tuple(each for each in arguments if each.port.dtype is None)
    unwanted = tuple(port for port in signature.outputs[:hidden] if port.dtype is not None)
    return Call(name, original, entry, tensors, fixed, unwanted)


def _paths(tree: Tree, path: str) -> Iterator[str]:
    if tree.kind is None:
        yield path
    for number, child in enumerate(tree.children):
        key = tree.keys[number] if tree.keys else number
        yield from _paths(child, f"{path}.{key}" if path else str(key))
