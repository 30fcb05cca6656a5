"""The parts of a message about a difference."""

import math
from typing import Any

import numpy as np
import torch

from rushlight.exir import agreement
from rushlight.exir.examples import Example

_ORDINALS = "", " on the second call", " on the third call"


def occasion(method: str, input_names: list[str], calls: list[Example]) -> str:
    """Which call the last one is, and its inputs' sizes."""
    sizes = []
    for name, value in zip(input_names, calls[-1].leaves, strict=True):
        if torch.is_tensor(value):
            sizes.append(f"{name} has the shape {list(value.shape)}")
        elif type(value) is int:
            sizes.append(f"{name} is {value}")
    within = "" if method == "forward" else f" in the method {method!r}"
    where = f" where {' and '.join(sizes)}" if sizes else ""
    return _ORDINALS[len(calls) - 1] + within + where


def difference(actual: Any, expected: Any) -> str:
    """Their kinds if those differ, or else the element that is furthest off."""
    if not agreement.is_like(actual, expected):
        return f"is {_summary(actual)}, not {_summary(expected)}"
    wide = torch.cdouble if expected.is_complex() else torch.double
    ours, theirs = actual.to(wide), expected.to(wide)
    gaps = (ours - theirs).abs().nan_to_num(math.inf, math.inf)
    gaps[(ours == theirs) | (ours.isnan() & theirs.isnan())] = 0
    index = tuple(map(int, np.unravel_index(int(gaps.argmax()), gaps.shape)))
    at = f" at {list(index)}" if index else ""
    return f"is {actual[index].item():.6g}{at}, not {expected[index].item():.6g}"


def _summary(value: Any) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
