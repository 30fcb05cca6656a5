"""The order of a tensor's axes in memory, for backends that keep pictures channels-last."""

from collections.abc import Sequence

type Order = tuple[int, ...]
"""Axes, outermost in memory first."""

CHANNELS_LAST = (0, 2, 3, 1)


def row_major(rank: int) -> Order:
    return tuple(range(rank))


def moves_between(source: Sequence[int], target: Sequence[int]) -> Order:
    """The transpose that takes a tensor held in one order to another."""
    return tuple(map(source.index, target))


def after_permute(order: Order, dims: Sequence[int]) -> Order:
    """The order in which the same memory holds `tensor.permute(dims)`."""
    return moves_between([dim % len(order) for dim in dims], order)
