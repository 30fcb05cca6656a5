"""Moving lanes between vectors."""

from collections.abc import Sequence

from rushlight.compiler.dtypes import INT64
from rushlight.compiler.emit.language.values import Value, llvm_type, mixed, vector


def as_bits(flags: Value) -> Value:
    """64 booleans as one integer, the first in its lowest bit."""
    return Value(
        flags.function, flags.function.builder.bitcast(flags.llvm, llvm_type(INT64)), INT64
    )


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a matrix. A square one swaps ever smaller blocks across its diagonal."""
    size, rows = len(rows), list(rows)
    if size != rows[0].lanes or size & size - 1:
        return [vector([row.lane(n) for row in rows]) for n in range(rows[0].lanes)]
    for block in (size >> n for n in range(1, size.bit_length())):
        upper = [size + n - block if n & block else n for n in range(size)]
        lower = [size + n if n & block else n + block for n in range(size)]
        for top in (n for n in range(size) if not n & block):
            pair = rows[top], rows[top + block]
            rows[top], rows[top + block] = mixed(*pair, upper), mixed(*pair, lower)
    return rows
