"""Running extremes, and the running logarithm of a sum of exponentials."""

import math
from functools import partial

from rushlight.compiler.dtypes import INT64
from rushlight.compiler.ir.expression import GREATEST, LEAST, Reducer, where
from rushlight.compiler.ir.graph import Tensor, compute
from rushlight.compiler.language import maths, values
from rushlight.compiler.language.values import Value
from rushlight.compiler.operators.conditions import dimension
from rushlight.compiler.operators.reductions import cumulative
from rushlight.compiler.operators.registry import operator
from rushlight.compiler.operators.views import converted


def running_extreme(reducer: Reducer, x: Tensor, dim: int) -> list[Tensor]:
    best, dim = converted(cumulative(reducer, x, dim), x.dtype), dimension(dim, x.rank)
    records = compute(
        x.shape, INT64, lambda *i: where(x[i].eq(best[i]) | x[i].ne(x[i]), i[dim] if i else 0, 0)
    )
    return [best, cumulative(GREATEST, records, dim)]


def _add_in_logarithms(a: Value, b: Value) -> Value:
    gap = values.where(a.eq(b), 0, abs(a - b))  # equal infinities have no difference
    return values.maximum(a, b) + maths.log1p(maths.exp(-gap))


_LOG_SUM = Reducer("log_sum", lambda dtype: -math.inf, _add_in_logarithms)

operator("cummax.out")(partial(running_extreme, GREATEST))
operator("cummin.out")(partial(running_extreme, LEAST))
operator("logcumsumexp.out")(partial(cumulative, _LOG_SUM))
