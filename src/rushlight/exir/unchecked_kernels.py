"""Eager kernels that trust their arguments, which made-up inputs can take out of bounds.

A loop is one of them: it may run for hours, or for ever, on other inputs than the example.
"""

from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_POOLS = {
    f"torchvision.{name}" for name in ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
}
_MOST_TRIPS = 10_000


class CheckingBounds(TorchFunctionMode):
    """Raises where the compiled code does, so that PyTorch neither crashes nor gives nonsense."""

    def __init__(self) -> None:
        super().__init__()
        self._trips = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._pack_padded_sequence:
            padded, lengths, batch_first = args
            if (lengths > padded.shape[int(batch_first)]).any():
                raise IndexError("a length is greater than the padded length")
        elif str(getattr(func, "overloadpacket", func)) in _POOLS:
            pictures, numbers = args[0], args[1][:, 0]
            if not ((numbers > -1) & (numbers < len(pictures))).all():
                raise IndexError("a region names no picture")
        elif func is torch.ops.higher_order.while_loop:
            test, body, *operands = args
            args = test, partial(self._trip, body), *operands
        return func(*args, **(kwargs or {}))

    def _trip(self, body: Any, *operands: Any) -> Any:
        self._trips += 1
        if self._trips > _MOST_TRIPS:
            raise TimeoutError(f"its loops take over {_MOST_TRIPS:,} trips")
        with self:
            return body(*operands)
