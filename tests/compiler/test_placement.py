"""Parts that are computed in place, inside the tensor that joins them."""

import pytest
import torch
from oracle import assert_matches, exported

import rushlight

LATE_SIZES = {
    "a count of data widens the rows": lambda x: torch.cat([x.cumsum(1), x[:, x[0] > 0]], 1),
    "a count of data moves the part": lambda x: torch.cat([x[0][x[0] > 0], x[1].cumsum(0)]),
    "a product": lambda x: torch.cat([x.T @ x, x.T[:, x[:, 0] > 0]], 1),
    "parts within parts": lambda x: torch.cat(
        [torch.cat([x.cumsum(1), x.softmax(1)], 1), x[:, x[0] > 0]], 1
    ),
    "an update": lambda x: torch.cat([x.index_fill(1, torch.tensor([0]), 7.0), x[:, x[0] > 0]], 1),
}


@pytest.mark.parametrize("name", LATE_SIZES)
def test_a_part_may_be_computed_before_the_size_that_places_it(name):
    function = LATE_SIZES[name]
    model = rushlight.load(exported(function, torch.randn(3, 9)))
    for _ in range(5):
        x = torch.randn(3, 9)
        assert_matches(model(x), function(x))
