"""The numbers that describe a processor to the scheduler: its speeds, its sizes and its traits."""

import math
from typing import NamedTuple


class Machine(NamedTuple):
    """The defaults were measured on Zen 3. A processor's record says where it differs."""

    # The core. Its operations are on whole vectors.
    multiply_adds_per_cycle: float = 2
    loads_per_cycle: float = 2
    latency: int = 4
    """Of a multiply-add, in cycles. This many sums are kept in flight to cover it."""
    misprediction_cycles: float = 30
    row_pointers: int = 8
    """General registers that a tile can spare, one for each of its rows."""
    transform_cycles: float = 2
    """Of Winograd's transforms, for each point and each vector of channels."""

    # Memory.
    line_bytes: int = 64
    first_cache_bytes: int = 32 << 10
    cache_bytes: int = 512 << 10
    """The largest cache that a core has to itself, on the smaller processors of the kind."""
    vector_cycles: float = 0.2
    """What a tile loses on each vector, which streams from that cache, and on each broadcast."""
    broadcast_cycles: float = 0.05
    rows_to_hide_loads: int = 3
    """A tile with fewer rows waits for that cache."""
    bytes_per_cycle: float = 6
    """From memory, where the weights of all but small models lie."""
    exposed_share: float = 0.3
    """Of the shorter of the arithmetic and the fetching, the part that the longer cannot hide."""
    prefetch_bytes: int = 6144
    """How far ahead one stream of weights is fetched. With 0, none is."""
    tiles_to_hide_memory: int = 32
    """Weights that more tiles than this read need no prefetching."""

    # Tasks.
    launch_instructions: int = 100
    sharing_instructions: int = 8000
    """Below this, handing work to another core costs more than it saves."""
    tasks_for_each_helper: int = 4
    matmul_tasks: int = 16
    loop_tasks: int = 64
    task_elements: int = 256
    """Below this, finding a task's indices would be a visible share of its time."""

    # Blocks, within what the caches allow.
    most_vectors: int = 8
    """In one row of a tile."""
    most_keys: int = 256
    patches: tuple[int, int] = (24, 48)
    """The fewest and the most that Winograd transforms together."""
    unrolled_dots: int = 80
    """In one turn of a loop over scalar sums."""

    # Choices.
    shallow_depth: int = 128
    """Up to this, an epilogue takes enough of a tile's time to be worth writing out."""
    sparse_integer_rows: int = 24
    """Enough to pay for widening the weights apart from the products."""
    worthwhile_share: float = 0.85
    """Of a direct tile's cycles, the most that a less predictable algorithm may be costed at."""
    weight_growth: float = math.inf
    """The budget for packed weights, as a multiple of the least that they could take."""

    # Traits.
    skips_zeros: bool = False
    """It loads vectors as fast as it multiplies them, so a tile of one row loses little."""
    packs_bytes: bool = True
    """It narrows several vectors of sums to one of bytes sooner than it narrows each."""
    has_slow_loops: bool = False
    """A loop's own instructions take as long as any others, so short loops are written out."""
    prefers_small_code: bool = False
    spares_memory: bool = False
    """Buffers are packed tightly, and none lives longer for the sake of speed."""
