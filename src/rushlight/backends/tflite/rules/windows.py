"""Pooling and resizing, and the padding that convolutions share with them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rushlight.backends.layout import CHANNELS_LAST
from rushlight.backends.partitioning import need
from rushlight.backends.tflite.builder import Builder
from rushlight.backends.tflite.graph import SAME, VALID, Tensor, integers
from rushlight.backends.tflite.operand import Operand
from rushlight.backends.tflite.rules.table import aten, rule
from rushlight.backends.tflite.rules.views import padded

Pair = Sequence[int]
# The integer kernel keeps positions in the input to this fraction of a pixel.
_BILINEAR_STEPS = 1024


def as_picture(b: Builder, x: Operand) -> Operand:
    """A batch of vectors or of sequences as pictures one pixel high."""
    return b.view(x, (*x.shape[:2], *[1] * (4 - x.rank), *x.shape[2:]))


def _padding_mode(x: Operand, reach: Pair, strides: Pair, margins: Pair, sizes: Pair) -> int | None:
    """The padding of TFLite's that puts the windows where PyTorch does, if there is one."""
    axes = list(zip(x.shape[2:], reach, strides, margins, sizes, strict=True))
    if all(start == 0 and out == (n - k) // step + 1 for n, k, step, start, out in axes):
        return VALID
    same = all(
        out == math.ceil(n / step) and start == max((out - 1) * step + k - n, 0) // 2
        for n, k, step, start, out in axes
    )
    return SAME if same else None


def _with_margins(
    b: Builder, x: Operand, reach: Pair, strides: Pair, margins: Pair, sizes: Pair, value: float
) -> Tensor:
    axes = zip(x.shape[2:], reach, strides, margins, sizes, strict=True)
    around = [(start, max((out - 1) * step + k - n - start, 0)) for n, k, step, start, out in axes]
    picture = Operand.of(b.tensor(x, CHANNELS_LAST), CHANNELS_LAST)
    return padded(b, picture, [(0, 0), (0, 0), *around], value).tensor


def framed(
    b: Builder, x: Operand, reach: Pair, strides: Pair, margins: Pair, sizes: Pair, value: float = 0
) -> tuple[Tensor, int]:
    """The input and the padding mode for an operator that slides a window over a picture."""
    mode = _padding_mode(x, reach, strides, margins, sizes)
    if mode is None:
        return _with_margins(b, x, reach, strides, margins, sizes, value), VALID
    return b.tensor(x, CHANNELS_LAST), mode


def _window(b: Builder, x: Operand, kernel: Pair, stride: Pair, padding: Pair) -> Any:
    """A batch of pictures, and the window's size, strides, margins and count of places."""
    pairs = ((each[0], each[-1]) for each in (kernel, stride or kernel, padding))
    return b.view(x, (1,) * (4 - x.rank) + x.shape), (*pairs, b.shape[-2:])


def _pool(code: str, b: Builder, source: Tensor, mode: int, window: Any) -> Operand:
    kernel, strides, _, sizes = window
    options = {"padding": mode, "strideH": strides[0], "strideW": strides[1]}
    options |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    shape = source.shape[0], *sizes, source.shape[3]
    result = b.add(code, [source], shape, source.quantization, **options)
    return b.view(Operand.of(result, CHANNELS_LAST), b.shape)


@rule(aten.max_pool2d_with_indices.default)
def max_pool(
    b: Builder, x: Operand, kernel: Pair, stride: Pair, padding: Pair, dilation: Pair, _: bool
) -> list[Operand]:
    need(max(dilation) == 1, "it is dilated")
    x, window = _window(b, x, kernel, stride, padding)
    reach, strides, margins, sizes = window
    source, mode = framed(b, x, reach, strides, margins, sizes, -math.inf)
    return [_pool("MAX_POOL_2D", b, source, mode, window)]


def _need_same_quantization(b: Builder, x: Operand) -> None:
    need(x.quantization == b.wanted, "its input and result are quantized differently")


@rule(aten.avg_pool2d.default)
def average_pool(
    b: Builder,
    x: Operand,
    kernel: Pair,
    stride: Pair,
    padding: Pair,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Operand:
    need(divisor is None, "it has a divisor_override")
    _need_same_quantization(b, x)
    x, window = _window(b, x, kernel, stride, padding)
    reach, strides, margins, sizes = window
    if count_include_pad and any(margins):
        axes = zip(x.shape[2:], *window, strict=True)
        inside = all((out - 1) * step + k <= n + 2 * start for n, k, step, start, out in axes)
        need(inside, "its ceil_mode adds windows that reach past the padding")
        source = _with_margins(b, x, reach, strides, margins, sizes, 0)
        return _pool("AVERAGE_POOL_2D", b, source, VALID, window)
    mode = _padding_mode(x, reach, strides, margins, sizes)
    need(mode is not None, "TFLite cannot leave this padding out of the averages")
    return _pool("AVERAGE_POOL_2D", b, b.tensor(x, CHANNELS_LAST), mode or SAME, window)


@rule(aten._adaptive_avg_pool2d.default)
def adaptive_average_pool(b: Builder, x: Operand, sizes: Pair) -> Operand:
    kernel, rest = np.divmod(x.shape[-2:], sizes)
    need(not rest.any(), "its windows differ in size")
    return average_pool(b, x, kernel.tolist(), (), (0, 0))


def _resize(code: str, b: Builder, x: Operand, factors: Any, **options: bool) -> Operand:
    # PyTorch samples by the given factor, and TFLite by the ratio of the sizes.
    exact = not factors or np.allclose(np.multiply(x.shape[2:], factors), b.shape[2:], 1e-7)
    need(exact or options.get("alignCorners"), "its scale factor does not give a whole size")
    inputs = [b.tensor(x, CHANNELS_LAST), integers(*b.shape[2:])]
    shape = [b.shape[dim] for dim in CHANNELS_LAST]
    return Operand.of(b.add(code, inputs, shape, x.quantization, **options), CHANNELS_LAST)


@rule(aten.upsample_nearest2d.vec, whole=True)
def nearest(b: Builder, x: Operand, _: Any, factors: Any) -> Operand:
    return _resize("RESIZE_NEAREST_NEIGHBOR", b, x, factors)


@rule(aten.upsample_bilinear2d.vec, whole=True)
def bilinear(b: Builder, x: Operand, _: Any, corners: bool, factors: Any) -> Operand:
    _need_same_quantization(b, x)
    for before, after in zip(x.shape[2:], b.shape[2:], strict=True):
        exact = (before - corners) * _BILINEAR_STEPS % max(after - corners, 1) == 0
        need(exact or not b.wanted, "in int8 it is exact only when it scales by a power of two")
    options = {"alignCorners": corners, "halfPixelCenters": not corners}
    return _resize("RESIZE_BILINEAR", b, x, factors, **options)
