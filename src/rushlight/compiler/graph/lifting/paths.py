"""What has happened on every path to an instruction.

Code may rely on a size or a check only if no jump can have skipped it.
"""

from rushlight.compiler.graph.operators.conditions import require

_UNREACHABLE = -1


class Paths:
    """A *fact* is a bit, which is set while every path here has passed a place that marks it."""

    def __init__(self) -> None:
        self._facts, self._known = 0, 0
        self._at_labels: dict[int, int] = {}
        self._position = 0
        self.here = self._marked()
        """Stands for having run the current stretch of code."""

    def new_fact(self) -> int:
        self._facts += 1
        return self._facts - 1

    def mark(self, fact: int) -> None:
        self._known |= 1 << fact

    def holds(self, fact: int) -> bool:
        return bool(self._known >> fact & 1)

    def require_passed(self, fact: int) -> None:
        require(self.holds(fact), "it reads a value that a jump may have skipped")

    def _marked(self) -> int:
        self.mark(fact := self.new_fact())
        return fact

    def arrive(self, position: int, starts_a_loop: bool) -> None:
        """At a jump's destination, or just after a jump."""
        self._known &= self._at_labels.pop(position, _UNREACHABLE)
        if starts_a_loop:
            self._at_labels[position] = self._known
        self._position, self.here = position, self._marked()

    def jump(self, destination: int, always: bool) -> None:
        there = self._at_labels.get(destination, _UNREACHABLE)
        if destination <= self._position:
            require(there & ~self._known == 0, "a loop can be entered elsewhere than at its start")
        else:
            self._at_labels[destination] = there & self._known
        if always:
            self._known = _UNREACHABLE
