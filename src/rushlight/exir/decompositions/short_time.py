"""Short-time Fourier transforms and their windows.

PyTorch's own rules for the transforms hold for only some lengths of the signal.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from rushlight.exir.decompositions.table import aten, decomposes

# PyTorch refuses windows that cover some sample with less than this.
_LEAST_COVER = 1e-11


def _window(
    shape: Callable[..., Tensor],
    length: int,
    periodic: bool = True,
    *parameters: float,
    **options: Any,
) -> Tensor:
    """`shape` takes positions from -1 to 1. A periodic window lacks the last of them."""
    dtype = options.get("dtype") or torch.get_default_dtype()
    if length <= 1:
        return torch.ones(length, dtype=dtype)
    positions = torch.arange(length, dtype=torch.float64) * 2 / (length - 1 + periodic) - 1
    named = {name: options[name] for name in ("alpha", "beta") if name in options}
    return shape(positions, *parameters, **named).to(dtype)


def _hamming(x: Tensor, alpha: float = 0.54, beta: float = 0.46) -> Tensor:
    return alpha + beta * (torch.pi * x).cos()


def _blackman(x: Tensor) -> Tensor:
    return 0.42 + 0.5 * (torch.pi * x).cos() + 0.08 * (2 * torch.pi * x).cos()


def _kaiser(x: Tensor, beta: float = 12.0) -> Tensor:
    return (beta * (1 - x * x).sqrt()).i0() / x.new_full((), beta).i0()


WINDOWS = {
    "bartlett_window": partial(_window, lambda x: 1 - x.abs()),
    "blackman_window": partial(_window, _blackman),
    "hamming_window": partial(_window, _hamming),
    "hann_window": partial(_window, partial(_hamming, alpha=0.5, beta=0.5)),
    "kaiser_window": partial(_window, _kaiser),
}
for _name in WINDOWS.keys() - {"hann_window"}:  # PyTorch has a rule for that one.
    _packet = getattr(aten, _name)
    _overloads = (getattr(_packet, name) for name in _packet.overloads() if "out" not in name)
    decomposes(*_overloads)(WINDOWS[_name])


def _centred(window: Tensor | None, length: int | None, n_fft: int, dtype: torch.dtype) -> Tensor:
    length = n_fft if length is None else length
    torch._check(0 < length <= n_fft, lambda: "win_length must be from 1 to n_fft")
    window = torch.ones(length, dtype=dtype) if window is None else window
    torch._check(window.shape == (length,), lambda: "the window must have win_length elements")
    left = (n_fft - length) // 2
    return window if length == n_fft else pad(window, (left, n_fft - length - left))


@decomposes(aten.stft.default)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Tensor:
    hop = n_fft // 4 if hop_length is None else hop_length
    torch._check(x.dim() in (1, 2), lambda: "stft takes a signal or a batch of them")
    torch._check(x.shape[-1] >= n_fft, lambda: "stft needs a signal of n_fft samples at least")
    torch._check(hop > 0, lambda: "hop_length must be positive")
    if align_to_window and win_length is not None:
        x = pad(x, [(n_fft - win_length) // 2] * 2)
    frames = aten.unfold_copy(x, -1, n_fft, hop)
    frames = frames * _centred(window, win_length, n_fft, x.dtype)

    is_complex = frames.is_complex()
    torch._check(is_complex or return_complex is not None, lambda: "stft needs return_complex")
    torch._check(not (is_complex and onesided), lambda: "a complex spectrum has two sides")
    transform = torch.fft.fft if is_complex or onesided is False else torch.fft.rfft
    spectra = transform(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return torch.view_as_real(spectra) if return_complex is False else spectra


@decomposes(aten.istft.default)
def istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Tensor:
    hop = n_fft // 4 if hop_length is None else hop_length
    torch._check(input.is_complex() and input.dim() in (2, 3), lambda: "istft takes spectra")
    torch._check(
        0 < hop <= (win_length or n_fft), lambda: "hop_length must be from 1 to win_length"
    )
    *batch, terms, count = input.shape
    onesided = terms != n_fft if onesided is None else onesided
    expected = n_fft // 2 + 1 if onesided else n_fft
    torch._check(terms == expected, lambda: f"istft needs {expected} frequencies")
    torch._check(not (return_complex and onesided), lambda: "a complex signal needs both sides")
    window = _centred(window, win_length, n_fft, input.dtype.to_real())
    torch._check(return_complex or not window.is_complex(), lambda: "the window must be real")

    transform = torch.fft.ifft if return_complex else torch.fft.irfft
    frames = transform(input.transpose(-1, -2), n_fft, norm="ortho" if normalized else None)
    start, covered = n_fft // 2 if center else 0, n_fft + hop * (count - 1)
    length = covered - 2 * start if length is None else length
    places = torch.arange(count).unsqueeze(1) * hop + torch.arange(n_fft)

    def overlap_added(parts: Tensor, *batch: Any) -> Tensor:
        # With room for both the frames and the result, it does not matter which is longer.
        room = parts.new_zeros(*batch, covered + length)
        sums = aten.index_put(room, [*[None] * len(batch), places], parts, True)
        return aten.slice_copy(sums, -1, start, start + length)

    cover = overlap_added(window * window)
    cover = torch.where(torch.arange(length) < covered - start, cover, 1)
    message = "istft's windows leave a gap: their overlapped squares must be above zero everywhere"
    torch._assert_async(~(cover.abs() < _LEAST_COVER).any(), message)
    return overlap_added(frames * window, *batch) / cover
