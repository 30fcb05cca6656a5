"""Chooses the layers that a thread computes together, a band at a time, within its own cache."""

from collections.abc import Iterator, Sequence

from rushlight.compiler.artifact import ALIGNMENT, Slot
from rushlight.compiler.ir.graph import Buffer, Method, Step, Tensor
from rushlight.compiler.ir.index import ceil_divide
from rushlight.compiler.ir.together import Bands, Carry, Together
from rushlight.compiler.passes.bands import Chain, buffer_of, chain_of, one_band
from rushlight.compiler.passes.memory import lifetimes
from rushlight.compiler.target import Target
from rushlight.formats.container import round_up

_MOST_WINDOWS = 2
_LEAST_ROWS = 8


def fuse_depth_first(method: Method, target: Target) -> None:
    """Layers around a sliding window, whose results between them would overflow the cache."""
    if target.bare_metal:  # `budget` does this there, as far as memory demands
        return
    first, last = lifetimes(method)
    end = len(method.steps) - 1
    while end > 0:  # backwards, so that the positions still to come stay as they were
        if chains := list(_chains(method.steps, end, first, last, target)):
            start, longest = chains[-1]
            if height := _height(longest, target):
                method.steps[start : end + 1] = [_sliding(longest, height)]
                end = start
        end -= 1


def _chains(
    steps: Sequence[Step],
    end: int,
    first: dict[Buffer, int],
    last: dict[Buffer, int],
    target: Target,
) -> Iterator[tuple[int, Chain]]:
    """Ever longer chains that end at a step."""
    inner, weights = set(), 0
    for start in reversed(range(end + 1)):
        step = steps[start]
        if not isinstance(step, Tensor) or _is_transformed(step):
            return
        weights += sum(each.most_bytes for each in step.operands if each.constant)
        if start == end:
            continue
        buffer = buffer_of(step)
        inner.add(buffer)
        is_spared = last.get(buffer, end + 1) <= end and buffer.size > 2 * target.cache_bytes
        if not is_spared or len(inner) > _MOST_WINDOWS or weights > target.cache_bytes // 4:
            return
        if min(first[each] for each in inner) == start:
            if (chain := chain_of(steps[start : end + 1])) is None:
                return
            yield start, chain


def _is_transformed(tensor: Tensor) -> bool:
    """Winograd's patches would be cut across."""
    return bool(tensor.formula and any(tiling.windows for tiling in tensor.formula.tilings))


def _height(chain: Chain, target: Target) -> int:
    """The tallest band that takes half the cache, or 0 if one row overflows even a shared one."""

    def size(height: int) -> int:
        return sum(chain.band_bytes(buffer, height) for buffer in chain.pitches)

    if size(1) > 16 * target.cache_bytes or chain.rows < _LEAST_ROWS:
        return 0
    heights = range(1, chain.rows // _LEAST_ROWS + 1)
    return max((each for each in heights if size(each) <= target.cache_bytes // 2), default=1)


def _sliding(chain: Chain, height: int) -> Together:
    bands = Bands.of(ceil_divide(chain.rows, height))
    parts = one_band(chain, height, bands.number, bands.follows)
    windows = {buffer_of(a): buffer_of(b) for a, b in zip(chain.tensors, parts, strict=True)}
    end, carries = 0, []
    for buffer, pitch in chain.pitches.items():
        window, shift = windows[buffer], chain.reaches[buffer].step * height * pitch
        window.slot, window.offset = Slot.SCRATCH, end
        if window.size > shift:
            carries.append(Carry(end, shift, window.size - shift))
        end += round_up(window.size, ALIGNMENT)
    return Together(chain.tensors, tuple(parts), bands, tuple(carries), end)
