"""Which operators take complex numbers.

A formula for real numbers may be wrong for complex ones, as a norm without a conjugate is. So an
operator is refused unless it is listed here, or has a complex form of its own.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from inspect import signature
from typing import Any

from rushlight.compiler.dtypes import is_complex
from rushlight.compiler.graph.expression import Expr
from rushlight.compiler.graph.method import Tensor
from rushlight.compiler.graph.operators import registry
from rushlight.compiler.graph.operators.complex_numbers import COMPLEX_FORMS
from rushlight.compiler.graph.operators.conditions import require

# A name without an overload stands for all of them.
_ANY_TYPE = """
    clone alias_copy detach_copy lift_fresh_copy _to_copy _to_dim_order_copy _clone_dim_order
    copy copy_ view_copy.out _unsafe_view et_view permute_copy transpose_copy t_copy expand_copy
    unsqueeze_copy squeeze_copy select_copy slice_copy narrow_copy split_copy split_with_sizes_copy
    unbind_copy unfold_copy diagonal_copy as_strided_copy repeat flip roll tril
    pixel_shuffle pixel_unshuffle cat stack constant_pad_nd
    reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d
    embedding index index_select gather masked_select index_put index_put_ scatter scatter_add
    slice_scatter select_scatter masked_scatter nonzero
    full full_like fill scalar_tensor zeros ones empty _empty_dim_order sym_size sym_numel
    add sub rsub mul neg eq ne where masked_fill isnan any all
    logical_and logical_or logical_xor logical_not mm bmm addmm baddbmm linear convolution
    Complex complex polar angle exp2 view_as_real_copy view_as_complex_copy
    _conj_copy _conj_physical conj_physical _neg_view_copy _fft_r2c _fft_c2r _fft_c2c
"""
UNCHANGED = frozenset(_ANY_TYPE.split())


def takes_complex(name: str) -> bool:
    short = name.partition("::")[2]
    return name in COMPLEX_FORMS or not UNCHANGED.isdisjoint((short, short.partition(".")[0]))


def _has_complex(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_has_complex, value))
    return is_complex(value.dtype) if isinstance(value, Tensor | Expr) else type(value) is complex


@cache
def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def admit(value: object) -> bool:
        found = _has_complex(value)
        require(not found or takes_complex(name), "complex numbers are not supported here")
        return found

    @wraps(function)
    def for_any_type(*arguments: Any, **keywords: Any) -> Any:
        if admit(arguments) and name in COMPLEX_FORMS:
            given = signature(function).bind(*arguments)
            given.apply_defaults()
            return COMPLEX_FORMS[name](*given.args)
        result = function(*arguments, **keywords)
        admit(result)
        return result

    return for_any_type


class _Operators(Mapping[str, Callable[..., Any]]):
    """The registry, as programs see it."""

    def __getitem__(self, name: str) -> Callable[..., Any]:
        return _guarded(name, registry.OPERATORS[name])

    def __iter__(self) -> Iterator[str]:
        return iter(registry.OPERATORS)

    def __len__(self) -> int:
        return len(registry.OPERATORS)


OPERATORS = _Operators()
