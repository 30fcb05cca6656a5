"""Reads whose index comes from a reduction that the same kernel has computed, as a vector."""

import pytest
import torch
from oracle import TARGET_NAMES, check
from torch.nn import functional

SELECTIONS = {
    "median": lambda x, dim: x.median(dim)[0],
    "nanmedian": lambda x, dim: x.nanmedian(dim)[0],
    "mode": lambda x, dim: x.round().mode(dim)[0],
    "argmax": lambda x, dim: x.gather(dim, x.argmax(dim, keepdim=True)),
    "count": lambda x, dim: x.gather(dim, (x > 0).sum(dim, keepdim=True) % x.shape[dim]),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_selecting_along_each_axis(name):
    torch.manual_seed(0)

    def along_each(*tensors):
        return [SELECTIONS[name](x, dim) for x in tensors for dim in range(x.dim())]

    check(along_each, torch.randn(3, 4, 5), torch.randn(3, 2, 3, 19))


def test_a_table_indexed_by_each_kind_of_kernel():
    torch.manual_seed(0)
    weights, filters = torch.randint(3, (6, 37)).float(), torch.randint(2, (20, 1, 3, 3)).float()

    def looked_up(table, rows, image):
        sums = (
            rows @ weights,
            rows[:1] @ weights,
            functional.conv2d(image, filters, groups=20),
            functional.max_pool2d(image, 2),
        )
        return [table[each.long()] for each in sums]

    rows, image = torch.randint(3, (9, 6)).float(), torch.randint(3, (1, 20, 6, 7)).float()
    check(looked_up, torch.randn(40), rows, image, targets=TARGET_NAMES)


def test_attention_whose_scores_index_a_table():
    torch.manual_seed(0)

    def attend(table, q, k, v):
        return table[(q @ k.mT).long()].softmax(-1) @ v

    q, k = torch.randint(3, (2, 2, 21, 8)).float()
    check(attend, torch.randn(40), q, k, torch.randn(2, 21, 8))
