"""Running extremes, and the running logarithm of a sum of exponentials."""

import math
from functools import partial

from rushlight.compiler.dtypes import INT64
from rushlight.compiler.graph import primitives
from rushlight.compiler.graph.expression import GREATEST, LEAST, Reducer, where
from rushlight.compiler.graph.method import Tensor, compute
from rushlight.compiler.graph.operators.conditions import dimension
from rushlight.compiler.graph.operators.reductions import cumulative
from rushlight.compiler.graph.operators.registry import operator
from rushlight.compiler.graph.operators.views import converted
from rushlight.compiler.graph.primitives import maths, primitive
from rushlight.compiler.graph.primitives.language import Value


def running_extreme(reducer: Reducer, x: Tensor, dim: int) -> list[Tensor]:
    best, dim = converted(cumulative(reducer, x, dim), x.dtype), dimension(dim, x.rank)
    records = compute(
        x.shape, INT64, lambda *i: where(x[i].eq(best[i]) | x[i].ne(x[i]), i[dim] if i else 0, 0)
    )
    return [best, cumulative(GREATEST, records, dim)]


@primitive()
def _add_in_logarithms(a: Value, b: Value) -> Value:
    gap = primitives.where(a.eq(b), 0, abs(a - b))  # equal infinities have no difference
    return maths.maximum(a, b) + maths.log1p(maths.exp(-gap))


_LOG_SUM = Reducer("log_sum", lambda dtype: -math.inf, _add_in_logarithms)

operator("cummax.out")(partial(running_extreme, GREATEST))
operator("cummin.out")(partial(running_extreme, LEAST))
operator("logcumsumexp.out")(partial(cumulative, _LOG_SUM))
