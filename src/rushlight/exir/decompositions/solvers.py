"""Linear algebra, in terms of the factorisations that the compiler has."""

from typing import Any

import torch
from torch import Tensor, linalg

from rushlight.exir.decompositions.table import aten, decomposes


def _identity(x: Tensor, rows: int, columns: int | torch.SymInt) -> Tensor:
    return torch.eye(rows, columns, dtype=x.dtype).expand(*x.shape[:-2], rows, columns)


# PyTorch checks for failure in an operator with no result. These have the factorisation check.
@decomposes(aten.linalg_cholesky.default)
def _cholesky(x: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky_ex(x, upper=upper, check_errors=True)[0]


@decomposes(aten.linalg_lu_factor.default)
def _lu_factor(x: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    return tuple(linalg.lu_factor_ex(x, pivot=pivot, check_errors=True))[:2]


@decomposes(aten.linalg_inv.default)
def _checked_inverse(x: Tensor) -> Tensor:
    return _inverse(x, check_errors=True)[0]


@decomposes(aten.linalg_solve.default)
def _checked_solve(a: Tensor, b: Tensor, *, left: bool = True) -> Tensor:
    return _solve(a, b, left=left, check_errors=True)[0]


@decomposes(aten.linalg_tensorinv.default)
def _tensor_inverse(x: Tensor, split: int = 2) -> Tensor:
    order = x.shape[split:].numel()
    return _checked_inverse(x.reshape(order, order)).reshape(x.shape[split:] + x.shape[:split])


@decomposes(aten.linalg_lu.default)
def _lu(x: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    return tuple(torch.lu_unpack(*linalg.lu_factor_ex(x, pivot=pivot)[:2]))


@decomposes(aten.linalg_lu_solve.default)
def _lu_solve(
    both: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    if not left:
        return _lu_solve(both, pivots, b.mH, adjoint=not adjoint).mH
    permutation, solve = torch.lu_unpack(both, pivots, False)[0], linalg.solve_triangular
    if adjoint:
        halfway = solve(both.mH, b, upper=False)
        return permutation @ solve(both.mH, halfway, upper=True, unitriangular=True)
    halfway = solve(both, permutation.mT @ b, upper=False, unitriangular=True)
    return solve(both, halfway, upper=True)


@decomposes(aten._linalg_solve_ex.default)
def _solve(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    both, pivots, failures = linalg.lu_factor_ex(a, check_errors=check_errors)
    vectors = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    x = _lu_solve(both, pivots, b.unsqueeze(-1) if vectors else b, left=left)
    return x.squeeze(-1) if vectors else x, both, pivots, failures


@decomposes(aten.linalg_inv_ex.default)
def _inverse(x: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    both, pivots, failures = linalg.lu_factor_ex(x, check_errors=check_errors)
    return _lu_solve(both, pivots, _identity(x, *x.shape[-2:])), failures


def _signed_pivots(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Factors of the determinant, and the factorisation that they come from."""
    both, pivots, _ = linalg.lu_factor_ex(x)
    factors, kept = both.diagonal(0, -2, -1), pivots == torch.arange(1, x.shape[-1] + 1)
    return torch.where(kept, factors, -factors), both, pivots


@decomposes(aten._linalg_det.default)
def _determinant(x: Tensor) -> tuple[Tensor, ...]:
    factors, *factorisation = _signed_pivots(x)
    return factors.prod(-1), *factorisation


@decomposes(aten._linalg_slogdet.default)
def _log_determinant(x: Tensor) -> tuple[Tensor, ...]:
    factors, *factorisation = _signed_pivots(x)
    return factors.sgn().prod(-1), factors.abs().log().sum(-1), *factorisation


@decomposes(aten.triangular_solve.default)
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    matrix = a.mT if transpose else a
    x = linalg.solve_triangular(matrix, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


@decomposes(aten.cholesky_solve.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mH if upper else factor
    halfway = linalg.solve_triangular(lower, b, upper=False)
    return linalg.solve_triangular(lower.mH, halfway, upper=True)


@decomposes(aten.cholesky_inverse.default)
def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(_identity(factor, *factor.shape[-2:]), factor, upper)


@decomposes(aten.linalg_householder_product.default)
def _householder_product(mirrors: Tensor, scales: Tensor) -> Tensor:
    return torch.ormqr(mirrors, scales, _identity(mirrors, *mirrors.shape[-2:]))


@decomposes(aten.linalg_qr.default)
def _qr(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    rows, columns = x.shape[-2:]
    inner = rows if mode == "complete" else torch.sym_min(rows, columns)
    mirrors, scales = torch.geqrf(x)
    q = x.new_zeros(0) if mode == "r" else torch.ormqr(mirrors, scales, _identity(x, rows, inner))
    return q, mirrors[..., :inner, :].triu()


@decomposes(aten.linalg_pinv.atol_rtol_tensor)
def _pseudo_inverse(
    x: Tensor, *, atol: Any = None, rtol: Any = None, hermitian: bool = False
) -> Tensor:
    if 0 in x.shape:
        return x.mT.clone()
    if hermitian:
        values, u = linalg.eigh(x)
        vh = u.mH
    else:
        u, values, vh = linalg.svd(x, full_matrices=False)
    atol = values.new_zeros(()) if atol is None else atol
    if rtol is None:
        rtol = torch.where(atol > 0, 0, torch.finfo(x.dtype).eps * torch.sym_max(*x.shape[-2:]))
    least = torch.maximum(atol, rtol * values.abs().amax(-1)).unsqueeze(-1)
    return vh.mH * torch.where(values.abs() > least, 1 / values, 0).unsqueeze(-2) @ u.mH
