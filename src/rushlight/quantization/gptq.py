"""Rounding in which the weights that are still to be rounded make up for the errors so far.

A row's errors `e` add `e @ H @ e` to the squared error of a layer's result, where `H` sums the
outer products of its inputs. With `H = L @ L.T`, that is the sum of the squares of `e @ L`. As `L`
is triangular, each term can be brought near zero by one weight, from the last to the first. The
idea is that of GPTQ (Frantar and others, 2022).
"""

from collections.abc import Callable, Iterable

import torch

_BLOCK = 64
_STRIP = 256


class Feedback:
    def __init__(self, factor: torch.Tensor, order: torch.Tensor) -> None:
        """`factor` is `L`, for the columns in `order`."""
        self._order, self._places = order, order.argsort()
        pivots = factor.diagonal().clone()
        self._shares = factor.div_(pivots).T.contiguous()
        self.importance = pivots.square()[self._places]
        """The cost of an error in each column, after others have made up for what they can."""

    def rounded(
        self,
        rows: torch.Tensor,
        scales: torch.Tensor,
        nearest: Callable[[torch.Tensor], torch.Tensor],
    ) -> torch.Tensor:
        """The rows in whole steps. Each weight has its scale in `scales`."""
        exact, scales = (each.T[self._order].contiguous() for each in (rows, scales))
        errors, steps = torch.empty_like(exact), torch.empty_like(exact)
        for end in range(len(exact), 0, -_BLOCK):
            start = max(end - _BLOCK, 0)
            wanted = exact[start:end].addmm(self._shares[start:end, end:], errors[end:])
            for at in reversed(range(start, end)):
                recent = slice(at + 1, end)
                column = wanted[at - start].addmv_(errors[recent].T, self._shares[at, recent])
                steps[at] = nearest(column.div_(scales[at]))
                torch.addcmul(exact[at], steps[at], scales[at], value=-1, out=errors[at])
        return steps[self._places].T


class Moments:
    """The sum of the outer products of a layer's inputs."""

    def __init__(self, width: int) -> None:
        self._lower, self._rows = torch.zeros(width, width), 0

    def add(self, inputs: Iterable[torch.Tensor]) -> None:
        rows = torch.cat([each.reshape(-1, len(self._lower)) for each in inputs])
        rows[~rows.sum(1).isfinite()] = 0  # Attention may leave NaN in the rows of padding.
        self._rows += len(rows)
        for start in range(0, len(self._lower), _STRIP):
            end = start + _STRIP
            self._lower[start:end, :end].addmm_(rows[:, start:end].T, rows[:, :end])

    def feedback(self, is_table: bool = False) -> Feedback | None:
        """None if the inputs say nothing. A table's rows are also read as they are."""
        power = self._lower.diagonal()
        if not power.any():
            return None
        # The strongest inputs are rounded first, while most columns remain to make up for them.
        order = power.argsort(stable=True)
        moments = self._lower.tril().add_(self._lower.tril(-1).T)[order[:, None], order]
        # Not the mean, which one outlier can raise a thousandfold.
        moments /= power[power > 0].median()
        # Few rows show correlations that are only chance, and miss inputs that are seldom active.
        doubt = 0.02 + 0.5 * len(power) / self._rows
        moments.diagonal().mul_(1 + doubt).add_(doubt + 0.5 * is_table)
        factor, failed = torch.linalg.cholesky_ex(moments)
        return None if failed or not factor.sum().isfinite() else Feedback(factor, order)
