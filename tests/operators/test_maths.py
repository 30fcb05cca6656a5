"""The vector maths against float64, in units in the last place."""

import math

import numpy as np
import pytest
import scipy.special
import torch
from oracle import TARGET_NAMES, exported

import rushlight

LIMITS = {
    **{"sqrt": 0.5, "reciprocal": 0.5, "rsqrt": 1.5, "exp": 2, "expm1": 5, "sigmoid": 4},
    **{"log": 3, "log1p": 5, "log2": 4, "log10": 4, "sin": 3, "cos": 3, "tanh": 7, "erf": 7},
}
SPECIAL = [0.0, -0.0, math.inf, -math.inf, math.nan, 1.0, -1.0, 1e-45, -1e-45, 3.4e38, -3.4e38]


def arguments():
    """Special values, every exponent, the busy range, and the zeros of sine and cosine."""
    chance = np.random.default_rng(0)
    anywhere = chance.integers(0, 0x7F80_0000, 100_000, np.uint32).view(np.float32)
    parts = (
        *(SPECIAL, np.sort(anywhere), -np.sort(anywhere), np.linspace(-110, 110, 100_001)),
        *(chance.normal(0, 2, 200_000), np.arange(-2000, 2000) * (math.pi / 2)),
    )
    return torch.from_numpy(np.concatenate(parts).astype(np.float32))


@pytest.fixture(scope="module")
def program():
    return exported(lambda x: [getattr(torch, name)(x) for name in LIMITS], arguments())


def units_off(ours, exact):
    with np.errstate(all="ignore"):
        nearest = exact.astype(np.float32)
        error = np.abs(ours - exact) / np.spacing(np.minimum(np.abs(nearest), np.float32(3e38)))
    same = (ours == nearest) | (np.isnan(ours) & np.isnan(exact))
    return np.where(same, 0, np.nan_to_num(error, nan=np.inf))


@pytest.mark.parametrize("target", TARGET_NAMES)
def test_float32_functions_are_within_a_few_units(program, target):
    x, failures = arguments(), {}
    for name, ours in zip(LIMITS, rushlight.load(program, target=target)(x), strict=True):
        ours, exact = np.asarray(ours), getattr(torch, name)(x.double()).numpy()
        errors = units_off(ours, exact)
        if name == "sigmoid":
            errors[x < -87] *= ours[x < -87] > 2.0**-126  # as in PyTorch, exp(-x) overflows
        zeros = exact == 0
        assert (np.signbit(ours[zeros]) == np.signbit(exact[zeros])).all(), name
        if errors.max() > LIMITS[name]:
            failures[name] = float(errors.max()), float(x[errors.argmax()])
    assert not failures


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversions_of_halves_are_exact(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    between = (every.double() + every.roll(1).double()).div(2).float()
    x = torch.cat([arguments(), between])
    model = rushlight.load(exported(lambda x, half: (x.to(dtype), half.float()), x, every))
    for ours, theirs in zip(model(x, every), (x.to(dtype), every.float()), strict=True):
        torch.testing.assert_close(torch.as_tensor(ours), theirs, rtol=0, atol=0, equal_nan=True)


def test_special_functions_over_their_whole_range():
    special = torch.special
    of_one = (
        *(special.digamma, special.erfinv, special.ndtri, special.erfcx, special.i0e, special.i1e),
        *(
            special.modified_bessel_k0,
            special.scaled_modified_bessel_k1,
        ),
        *(lambda x: special.polygamma(2, x.abs()), lambda x: special.zeta(2.5, x.abs())),
        lambda x: special.gammainc(x.abs().clamp(max=1e3), x.abs().roll(3).clamp(max=1e3)),
        lambda x: special.gammaincc(x.abs().clamp(max=1e3), x.abs().roll(3).clamp(max=1e3)),
    )
    sizes = torch.logspace(-12, 3, 400, dtype=torch.float64)
    x = torch.cat([sizes, -sizes[:-1], torch.tensor([0, 1, -1, math.nan])])
    model = rushlight.load(exported(lambda x: [function(x) for function in of_one], x))
    for number, (function, ours) in enumerate(zip(of_one, model(x), strict=True)):
        torch.testing.assert_close(
            torch.as_tensor(ours), function(x), rtol=1e-7, atol=1e-11, equal_nan=True,
            msg=lambda text, number=number: f"function {number}: {text}",
        )  # fmt: skip


def test_airy_function_against_scipy():
    """PyTorch's own is off in the fourth digit near -2.1."""
    x = torch.linspace(-30, 30, 1201, dtype=torch.float64)
    ours = rushlight.load(exported(torch.special.airy_ai, x))(x)
    np.testing.assert_allclose(ours, scipy.special.airy(x.numpy())[0], rtol=1e-7, atol=1e-11)
