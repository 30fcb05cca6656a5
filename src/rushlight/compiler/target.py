"""What code is generated for: an instruction set, a system, and a machine to tune for."""

from typing import NamedTuple

from rushlight.compiler.artifact import ALIGNMENT
from rushlight.compiler.dtypes import INT32, INT64, DType
from rushlight.compiler.machine import Machine


class Dot(NamedTuple):
    """An instruction that multiplies runs of small integers and sums each run into an int32."""

    intrinsic: str | None
    """None for the generic form."""
    depth: int
    left: str
    right: str
    accumulates: bool = True
    scalar_sums: int = 0
    """If each sum takes a general register, how many of them a tile may have."""
    by_words: bool = False
    """It reads four weights as a word, and widens the even bytes and then the odd ones."""
    rows: int = 1
    """Rows of the left operand that one instruction takes."""
    widening: str | None = None
    """If the sums are pairs of int16, the instruction that then adds each pair."""


class Target(NamedTuple):
    name: str
    triple: str
    cpu: str
    """LLVM's name for the basic instruction set."""
    features: tuple[str, ...]
    """What a host must have to run this target's code."""
    lanes: int
    """float32 values in a vector register."""
    registers: int
    """Vector registers free for a tile and its operands."""
    dots: tuple[Dot, ...]
    """Best first. The last takes one row."""
    machine: Machine
    llvm_options: tuple[str, ...] = ()
    """Switches for LLVM, each with its sign, that ask nothing more of the processor."""
    threaded: bool = True
    """Whether kernels may be handed to a pool. If not, entries call them directly."""
    abi: str = ""
    """LLVM's name for the calling convention, where the triple leaves it open."""
    nibble_dot: Dot | None = None
    """A quicker form that is exact only for 4-bit weights."""

    def lanes_of(self, itemsize: int) -> int:
        return max(self.lanes * 4 // max(itemsize, 4), 1)

    @property
    def architecture(self) -> str:
        return architecture_of(self.triple)

    @property
    def word(self) -> DType:
        """The type of addresses, and of the indices that fit it."""
        return INT64 if "64" in self.architecture else INT32

    @property
    def alignment(self) -> int:
        """Of buffers: a line of the cache, or where memory is scarce, the widest element."""
        return 8 if self.machine.spares_memory else ALIGNMENT

    @property
    def is_cortex_m(self) -> bool:
        return self.architecture.startswith("thumb")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple.split("-")

    @property
    def bare_metal(self) -> bool:
        return "none" in self.triple.split("-")


def architecture_of(triple: str) -> str:
    return triple.split("-")[0].replace("arm64", "aarch64")
