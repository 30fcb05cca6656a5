"""The table of operators.

An operator's function takes the operator's arguments in declared order, without the outs:
tensors, numbers, lists and None. A size may be symbolic. With a keyword parameter `out`, it also
receives what the file declares about its first result.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rushlight.compiler.dtypes import DType

OPERATORS: dict[str, Callable[..., Any]] = {}
CHANGED_ARGUMENTS: dict[str, Sequence[int]] = {}


class Declared(NamedTuple):
    dtype: DType
    bounds: tuple[int, ...]


def operator[F: Callable[..., Any]](*names: str, changes: Sequence[int] = ()) -> Callable[[F], F]:
    """Register a function under names such as "add.out". The default namespace is `aten`.

    `changes` has the positions of arguments that the operator writes to, beside its outs. The
    function returns their new contents after its results.
    """

    def register(function: F) -> F:
        for name in names:
            qualified = name if "::" in name else f"aten::{name}"
            assert qualified not in OPERATORS, name
            OPERATORS[qualified], CHANGED_ARGUMENTS[qualified] = function, changes
        return function

    return register
