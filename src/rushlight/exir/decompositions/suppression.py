"""torchvision's non-maximum suppression, as a sort and a mask, which bounds its result.

Nothing here imports torchvision: its operators exist only if the model has imported it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

# Up to this many boxes, torchvision keeps classes apart by moving their boxes apart.
_MOST_BOXES_MOVED = 1000


@torch.library.custom_op("rushlight::nms_mask", mutates_args=())
def nms_mask(boxes: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    """Which boxes no earlier survivor of their class overlaps by more than the threshold."""
    kept = boxes.new_zeros(len(boxes), dtype=torch.bool)
    classes = kept.long() if classes is None else classes
    for label in classes.unique():
        (members,) = torch.where(classes == label)
        equal_scores = boxes.new_zeros(len(members))
        kept[members[torch.ops.torchvision.nms(boxes[members], equal_scores, threshold)]] = True
    return kept


@nms_mask.register_fake
def _(boxes: Tensor, classes: Tensor | None, threshold: float) -> Tensor:
    return boxes.new_empty(boxes.shape[0], dtype=torch.bool)


def _nms(boxes: Tensor, scores: Tensor, threshold: float, classes: Tensor | None = None) -> Tensor:
    order = scores.sort(stable=True, descending=True).indices
    classes = None if classes is None else classes.index_select(0, order)
    return order.masked_select(nms_mask(boxes.index_select(0, order), classes, threshold))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """torchvision has two ways, which round differently, and branches on the count of boxes."""
    torch._check(scores.shape[0] == boxes.shape[0], lambda: "each box needs one score")
    torch._check(idxs.shape[0] == boxes.shape[0], lambda: "each box needs one class")
    few = torch.scalar_tensor(boxes.shape[0], dtype=torch.int64) <= _MOST_BOXES_MOVED
    furthest = torch.nn.functional.pad(boxes, (0, 0, 0, 1), value=-torch.inf).max()
    shifts = idxs.to(boxes.dtype) * (furthest + 1)
    moved = torch.where(few, boxes + shifts.unsqueeze(1), boxes)
    return _nms(moved, scores, iou_threshold, idxs.masked_fill(few, 0))


def torchvision_decompositions() -> dict[OpOverload, Callable[..., Any]]:
    operators = torch.ops.torchvision
    return {operators.nms.default: _nms} if hasattr(operators, "nms") else {}
