"""What our files add to ExecuTorch's: JSON under one key of the program's named data."""

import dataclasses
import json
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, get_args, get_origin

from rushlight.errors import FormatError, InputError
from rushlight.formats.delegation import Delegation

METADATA_KEY = "rushlight.metadata"
_VERSION = 1
DEEPEST = 100


@dataclass(frozen=True)
class Extent:
    """The size of a dynamic axis: `scale * symbol + offset`."""

    symbol: str
    scale: int = 1
    offset: int = 0


@dataclass(frozen=True)
class Range:
    """The values that a symbol may take, both ends included."""

    minimum: int
    maximum: int


@dataclass
class InputInfo:
    name: str
    shape: list[int | Extent] | None  # None for an input that is not a tensor
    value: Extent | None = None  # for an integer input that may vary


@dataclass(frozen=True)
class Assertion:
    """A `select_copy` in chain 0 whose index is 0 if a check holds, and else out of range."""

    instruction: int
    message: str


@dataclass
class MethodInfo:
    inputs: list[InputInfo] = field(default_factory=list)
    symbols: dict[str, Range] = field(default_factory=dict)
    # For each instruction of chain 0, its module's path in the user's model; "" is the root.
    modules: list[str] = field(default_factory=list)
    assertions: list[Assertion] | None = None
    delegation: Delegation | None = None
    # For each of the plan's delegates, how many of its call's arguments are results.
    delegate_results: list[int] | None = None


@dataclass
class Metadata:
    methods: dict[str, MethodInfo] = field(default_factory=dict)
    properties: dict[str, Any] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        try:
            document = {"version": _VERSION, **dataclasses.asdict(self)}
            return json.dumps(document, separators=(",", ":"), allow_nan=False).encode()
        except (TypeError, ValueError) as error:
            raise InputError(f"a program's properties must be JSON: {error}") from None

    @classmethod
    def from_bytes(cls, data: bytes | memoryview, name: str) -> Metadata:
        """Parse and check the entry. Errors call its file `name`."""
        try:
            document = json.loads(bytes(data))
            check_depth(document)
            version = _convert(_Versioned, document, METADATA_KEY).version
            if version > _VERSION:
                raise FormatError(
                    f"{name} needs a newer Rushlight: its metadata has version {version}, "
                    f"and the newest known is {_VERSION}"
                )
            return _convert(cls, document, METADATA_KEY)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{name} has damaged metadata: {error}") from None


def check_depth(document: Any) -> None:
    """Whatever copies or prints a document recurses through it."""
    level = [document]
    for _ in range(DEEPEST):
        containers = (each for each in level if isinstance(each, dict | list))
        level = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    if level:
        raise ValueError(f"it is nested over {DEEPEST} deep")


@dataclass
class _Versioned:
    version: int


def _convert(hint: Any, value: Any, where: str) -> Any:
    """Build a `hint` from parsed JSON. Unknown keys are ignored, to leave room for additions."""
    if hint is Any:
        return value
    choices = get_args(hint) if get_origin(hint) is UnionType else (hint,)
    for choice in choices:
        if dataclasses.is_dataclass(choice) and type(value) is dict:
            return _convert_object(choice, value, where)
        if type(value) is not (get_origin(choice) or choice):
            continue
        if type(value) is list:
            (item_hint,) = get_args(choice)
            return [_convert(item_hint, item, f"{where}[{i}]") for i, item in enumerate(value)]
        if type(value) is dict:
            _, item_hint = get_args(choice)
            return {
                k: _convert(item_hint, item, f"{where}[{k!r:.80}]") for k, item in value.items()
            }
        if type(value) is int and not -(2**63) <= value < 2**63:
            break
        if type(value) is str:
            value.encode()  # JSON can spell half a character, which nothing can print
        return value
    raise ValueError(f"{where} cannot be {value!r:.80}")


def _convert_object(record: Any, value: dict[str, Any], where: str) -> Any:
    fields = dataclasses.fields(record)
    value = {item.name: None for item in fields if item.default is None} | value
    if missing := [item.name for item in fields if item.name not in value]:
        raise ValueError(f"{where} lacks {', '.join(missing)}")
    return record(
        *(_convert(item.type, value[item.name], f"{where}.{item.name}") for item in fields)
    )
