"""Chooses the layers that a thread computes together, a row tile at a time, in its own cache."""

from collections.abc import Iterator, Sequence

from rushlight.compiler.artifact import ALIGNMENT, Slot
from rushlight.compiler.graph.index import ceil_divide
from rushlight.compiler.graph.method import Buffer, Method, Step, Tensor, buffer_of
from rushlight.compiler.schedule.fusion_group import Carry, FusionGroup, RowTiles
from rushlight.compiler.schedule.memory import lifetimes
from rushlight.compiler.schedule.row_tiles import Chain, chain_of, one_row_tile
from rushlight.compiler.target import Target
from rushlight.formats.container import round_up

_MOST_WINDOWS = 2
_LEAST_ROWS = 8


def fuse_depth_first(method: Method, target: Target) -> None:
    """Layers around a sliding window, whose results between them would overflow the cache."""
    first, last = lifetimes(method)
    end, cache_bytes = len(method.steps) - 1, target.machine.cache_bytes
    while end > 0:  # backwards, so that the positions still to come stay as they were
        if chains := list(_chains(method.steps, end, first, last, cache_bytes)):
            start, longest = chains[-1]
            if height := _height(longest, cache_bytes):
                method.steps[start : end + 1] = [_sliding(longest, height)]
                end = start
        end -= 1


def _chains(
    steps: Sequence[Step],
    end: int,
    first: dict[Buffer, int],
    last: dict[Buffer, int],
    cache_bytes: int,
) -> Iterator[tuple[int, Chain]]:
    """Ever longer chains that end at a step."""
    inner, weights = set(), 0
    for start in reversed(range(end + 1)):
        step = steps[start]
        if not isinstance(step, Tensor):
            return
        weights += sum(each.most_bytes for each in step.operands if each.constant)
        if start == end:
            continue
        buffer = buffer_of(step)
        inner.add(buffer)
        is_spared = last.get(buffer, end + 1) <= end and buffer.size > 2 * cache_bytes
        if not is_spared or len(inner) > _MOST_WINDOWS or weights > cache_bytes // 4:
            return
        if min(first[each] for each in inner) == start:
            if (chain := chain_of(steps[start : end + 1])) is None:
                return
            yield start, chain


def _height(chain: Chain, cache_bytes: int) -> int:
    """The tallest that takes half the cache, or 0 if one row overflows even a shared cache."""

    def size(height: int) -> int:
        return sum(chain.tile_bytes(buffer, height) for buffer in chain.pitches)

    if size(1) > 16 * cache_bytes or chain.rows < _LEAST_ROWS:
        return 0
    heights = range(1, chain.rows // _LEAST_ROWS + 1)
    return max((each for each in heights if size(each) <= cache_bytes // 2), default=1)


def _sliding(chain: Chain, height: int) -> FusionGroup:
    row_tiles = RowTiles.of(ceil_divide(chain.rows, height))
    parts = one_row_tile(chain, height, row_tiles.number, row_tiles.follows)
    windows = {buffer_of(a): buffer_of(b) for a, b in zip(chain.tensors, parts, strict=True)}
    end, carries = 0, []
    for buffer, pitch in chain.pitches.items():
        window, shift = windows[buffer], chain.reaches[buffer].step * height * pitch
        window.slot, window.offset = Slot.SCRATCH, end
        if window.size > shift:
            carries.append(Carry(end, shift, window.size - shift))
        end += round_up(window.size, ALIGNMENT)
    return FusionGroup(chain.tensors, tuple(parts), row_tiles, tuple(carries), end)
