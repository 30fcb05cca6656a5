"""Compares two tensors so that a huge element hides no error in the others."""

import numpy
import torch

# The greatest of a million normally distributed magnitudes is about this many lower quartiles.
_SPREAD = 16


def ordinary_scale(magnitudes):
    """The greatest magnitude that is no outlier. Rounding errors of sums that cancel follow it.

    Each distinct value counts once, so a mask's filler is an outlier however much it covers.
    """
    distinct = numpy.unique(magnitudes[magnitudes.isfinite()].numpy())
    if not distinct.size:
        return 0.0
    lower_quartile = float(distinct[(distinct.size - 1) // 4])
    return min(float(distinct[-1]), _SPREAD * lower_quartile)


def assert_close(ours, theirs, relative, share, least_scale=0.0, name="result"):
    """A float may be off by `relative` of itself, or by `share` of its tensor's ordinary scale.

    All else must be equal: shapes, types, integers, NaN and infinities. `least_scale` is for
    results that are mostly rounding errors of greater operands.
    """
    alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if alike and (theirs.is_floating_point() or theirs.is_complex()):
        wide = theirs.to(torch.cdouble if theirs.is_complex() else torch.double)
        magnitudes = wide.abs()
        floor = share * max(ordinary_scale(magnitudes), least_scale)
        allowed = (relative * magnitudes.nan_to_num(0, 0, 0)).clamp(min=floor)
        # What is close enough is made equal, so that the message tells only of the rest.
        ours = torch.where((ours.to(wide.dtype) - wide).abs() <= allowed, theirs, ours)
    torch.testing.assert_close(
        ours, theirs, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )
