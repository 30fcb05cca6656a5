"""Where bytes lie in a file."""

from typing import NamedTuple


class Span(NamedTuple):
    offset: int  # from the start of the file
    size: int

    @property
    def end(self) -> int:
        return self.offset + self.size

    def of(self, data: memoryview) -> memoryview:
        return data[self.offset : self.end]
