"""The oracle must notice errors, or no other test means anything."""

import math

import pytest
import torch
from oracle import assert_matches


def noise(count):
    return torch.randn(count, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("huge", [1e6, -1e9, math.inf])
@pytest.mark.parametrize("count", [1, 500, 990])
def test_huge_values_hide_no_error_beside_them(huge, count):
    expected = noise(1000)
    expected[-count:] = huge
    actual = expected.clone()
    assert_matches(actual, expected)
    actual[0] += 1e-3
    with pytest.raises(AssertionError, match=r"Mismatched elements: 1 / 1000"):
        assert_matches(actual, expected)


def test_nor_do_huge_values_that_all_differ():
    expected = torch.cat([noise(500), 1e9 * noise(500)])
    with pytest.raises(AssertionError, match="Mismatched"):
        assert_matches(expected + 1e-3, expected)


@pytest.mark.parametrize("small", [0.0, 0.5])
def test_nor_does_one_in_a_tiny_tensor(small):
    expected = torch.tensor([small, 1e9])
    with pytest.raises(AssertionError, match="Mismatched"):
        assert_matches(expected + 1e-3, expected)


def test_a_huge_value_is_judged_by_its_own_size():
    expected = torch.cat([noise(100), torch.tensor([1e9])])
    assert_matches(expected * (1 + 2e-6), expected)
    with pytest.raises(AssertionError, match="Mismatched elements: 1 / "):
        assert_matches(torch.cat([noise(100), torch.tensor([1.0001e9])]), expected)


def test_a_sum_that_cancels_may_round_as_its_neighbours_do():
    expected = torch.cat([noise(100), torch.tensor([1e-9, 0.0])])
    assert_matches(expected + 1e-6, expected)


@pytest.mark.parametrize(
    "actual",
    [
        torch.tensor([1.0, math.nan, 3e38]),
        torch.tensor([1.0, math.nan, -math.inf]),
        torch.tensor([1.0, 0.0, math.inf]),
        torch.tensor([math.nan, math.nan, math.inf]),
        torch.tensor([[1.0, math.nan, math.inf]]),
        torch.tensor([1.0, math.nan, math.inf], dtype=torch.double),
    ],
)
def test_shapes_types_nan_and_infinities_must_be_equal(actual):
    with pytest.raises(AssertionError, match="result 0"):
        assert_matches(actual, torch.tensor([1.0, math.nan, math.inf]))
