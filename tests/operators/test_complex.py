import math

import pytest
import torch
from oracle import TARGET_NAMES, check, exported
from torch import nn
from torch.export import Dim
from torch.nn import functional

from rushlight.compiler.graph.operators import OPERATORS
from rushlight.compiler.graph.operators.complex_numbers import COMPLEX_FORMS
from rushlight.compiler.graph.operators.complex_support import UNCHANGED
from rushlight.errors import UnsupportedError

both_types = pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128], ids=str)


def numbers(*shape, dtype=torch.complex64):
    return torch.randn(shape, dtype=dtype)


@both_types
def test_arithmetic(dtype):
    def arithmetic(a, b):
        return (
            [a + b, a - b, a * b, a / b, -a, a**b, a.reciprocal(), torch.add(a, b, alpha=0.3 - 2j)],
            [a * 0.1, a + 2, 1 - a, 3 / a, a * 1j, 1j - a, a / (1 + 2j), 2**a, 1j**a, a**0.3j],
            [a**exponent for exponent in (0, 1, 2, 3, 5, -1, -2, 0.5, -0.5, 1.7)],
            [a == b, a != b, a == a[0], a == 1j, a.isnan(), a.bool(), a.logical_and(b)],
        )

    check(arithmetic, numbers(3, 19, dtype=dtype), numbers(19, dtype=dtype), targets=TARGET_NAMES)


def test_a_scalar_keeps_its_precision():
    def scaled(z):
        return z * (0.1 + 0.2j), z.real + 0.3j, torch.add(z, z, alpha=0.7j), z.clone().fill_(0.1j)

    check(scaled, numbers(5, dtype=torch.complex128), tolerance=1e-15)


@both_types
def test_functions(dtype):
    names = """abs angle sgn exp expm1 exp2 log log2 log10 log1p sqrt rsqrt sigmoid square
        sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh conj_physical"""
    z = numbers(21, dtype=dtype)
    check(lambda z: [getattr(z, name)() for name in names.split()], z, also=[(z * 1e-6,)])


@both_types
def test_extreme_values_and_branch_cuts(dtype):
    huge, tiny = torch.finfo(dtype).max / 4, torch.finfo(dtype).tiny * 4
    cuts = [complex(-4, 0.0), complex(-4, -0.0), 0j, 2j, complex(3, 0.0)]
    odd = [complex(math.inf, 1), complex(1, -math.inf), complex(math.nan, math.inf), math.nan]

    def functions(cuts, extreme, odd):
        return (
            [cuts.sqrt(), cuts.log(), cuts.angle(), cuts.sgn(), cuts.exp(), cuts.flip(0) / cuts],
            [extreme.abs().log(), extreme / extreme.conj(), extreme.sgn()],
            [odd.abs(), odd.isinf(), odd.isnan(), odd.isfinite(), odd == odd],
        )

    extreme = [complex(huge, huge), complex(tiny, -tiny), complex(tiny, huge)]
    check(functions, *(torch.tensor(each, dtype=dtype) for each in (cuts, extreme, odd)))


@both_types
def test_parts(dtype):
    def parts(z, x):
        return (
            [z.real, z.imag, z.conj() * z, z.conj().imag + 0, z.mH @ z, z.conj().resolve_conj()],
            [torch.view_as_real(z), torch.view_as_complex(x), torch.view_as_real(z[0, 0])],
            [torch.complex(z.imag, x[0, :, 0]), torch.polar(z.abs(), x[..., 1]), x.conj()],
        )

    z = numbers(3, 11, dtype=dtype)
    check(
        parts,
        z,
        torch.randn(3, 11, 2, dtype=z.real.dtype),
        also=[(z.conj(), z.real[..., None].repeat(1, 1, 2))],
    )


@pytest.mark.filterwarnings("ignore:Casting complex")
def test_promotion_and_conversion():
    def mixed(z, wide, x, double, whole):
        return (
            [z + wide, z * x, z * double, z - whole, z * (x > 0), z / whole, z * x.bfloat16()],
            [
                z * wide[0],
                z * double[0],
                x * wide[0],
                double * z[0],
                whole * wide[0],
                z[0] * double[0],
            ],
            [x * 1j, double * 1j, whole + 1j, x**1j, double == 1j, torch.cat([z, double])],
            [z.cdouble(), wide.cfloat(), z.double(), z.half(), wide.int(), whole.cfloat()],
            [x.half().cdouble(), torch.where(x > 0, z, double), torch.where(x > 0, x, 2j)],
        )

    x = torch.randn(9)
    wide = numbers(9, dtype=torch.complex128) * 5
    check(mixed, numbers(9), wide, x, x.double(), torch.arange(1, 10), tolerance=1e-5)


@both_types
def test_moving_elements(dtype):
    def moves(z, index):
        mask = z.real > 0
        return (
            [z.T.reshape(-1), z[1:, ::2], z.flip(0), z.repeat(2, 1), z.roll(2, 1), z.tril()],
            [z[index], z.index_select(1, index), z.gather(0, index[:, None]), *z.split(3, 1)],
            [torch.cat([z, z * 2], 1), torch.stack([z, -z]), z.masked_fill(mask, 1 - 1j)],
            [functional.pad(z, (1, 2, 0, 1)), functional.pad(z[None], (2, 1), "reflect")],
            [z.index_put((index,), z[:3], accumulate=True), z.index_add(0, index, z[:3])],
            [torch.full_like(z, 0.1 + 2j), torch.zeros_like(z), torch.ones(2, dtype=dtype)],
            [z[:0] * 2, z[:0].sum(0), z[0, 0] * z[1, 1]],
        )

    check(moves, numbers(4, 13, dtype=dtype), torch.tensor([3, 0, 3]))


@both_types
def test_reductions(dtype):
    def reductions(z):
        return (
            [
                z.sum(),
                z.sum(0),
                z.mean(),
                z.mean(1, keepdim=True),
                z.prod(0),
                z.prod(1),
                z[0].prod(),
            ],
            [z.cumsum(1), z.cumprod(0), z.var(), z.std(1), z.norm(), z.any(), z.all(0)],
            [z.sum(1, dtype=torch.complex128).to(dtype), z.real.sum(0, dtype=dtype)],
        )

    check(reductions, numbers(5, 21, dtype=dtype))


@both_types
def test_products(dtype):
    def products(a, b):
        return (
            [a @ b, a[0] @ b, a[0, 0] @ b, a @ a.mT, torch.vdot(b[:, 0], b[:, 1])],
            [torch.addmm(b[0], a[0], b, beta=1j, alpha=2), torch.einsum("bik,kj->bj", a, b)],
            functional.conv1d(a, b.T[:4, :7, None].repeat(1, 1, 3), b[0, :4], padding=1),
        )

    check(products, numbers(2, 7, 10, dtype=dtype), numbers(10, 19, dtype=dtype))


def test_lazy_conjugates_and_changed_inputs():
    weight = numbers(3, 4).conj()

    def change(z):
        z.mul_(weight)
        z.imag[1] = 3
        return z + weight.imag

    check(change, numbers(3, 4))


class Rotary(nn.Module):
    """Rotates pairs by a complex buffer, mixes them by a complex layer, and keeps a total."""

    def __init__(self):
        super().__init__()
        self.register_buffer("turns", torch.polar(torch.ones(16, 4), torch.randn(16, 4)))
        self.register_buffer("total", numbers(5))
        self.mix, self.gain = nn.Linear(4, 5, dtype=torch.complex64), nn.Parameter(numbers())

    def forward(self, x):
        rotated = torch.view_as_complex(x.unflatten(-1, (4, 2))) * self.turns[: x.shape[0]]
        mixed = self.mix(rotated) * self.gain
        self.total += mixed.sum(0)
        return torch.view_as_real(rotated).flatten(1), mixed + self.total


def test_constants_state_and_a_dynamic_length():
    also = [(torch.randn(length, 8),) for length in (16, 2)]
    check(Rotary(), torch.randn(5, 8), dynamic=({0: Dim("length", max=16)},), also=also)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda z: z.amax(0), "amax"),
        (lambda z: z.softmax(0), "softmax"),
    ],
)
def test_other_operators_are_refused_by_name(function, name):
    with pytest.raises(UnsupportedError, match=f"{name}.*complex"):
        exported(function, numbers(1))


def test_every_name_listed_for_complex_numbers_is_an_operator():
    names = {name.partition("::")[2] for name in OPERATORS}
    assert names | {name.partition(".")[0] for name in names} >= UNCHANGED
    assert set(COMPLEX_FORMS) <= set(OPERATORS)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_half_precision_is_refused():
    with pytest.raises(UnsupportedError, match="complex32"):
        exported(lambda z: z.chalf(), numbers(1))
