"""Texts that generated code picks by number, and the code that writes them out."""

from collections.abc import Iterable, Sequence

from rushlight.compiler.dtypes import INT64, UINT8, UINT64
from rushlight.compiler.emit.language.function import Function
from rushlight.compiler.emit.language.memory import Pointer, Variable
from rushlight.compiler.emit.language.values import Value, where
from rushlight.errors import plain

_DETAIL = 1
"""The byte that stands for a number."""


def packed(texts: Iterable[Sequence[str]]) -> bytes:
    """Each text is the parts between which its numbers go."""
    return b"".join(chr(_DETAIL).join(map(plain, parts)).encode() + b"\0" for parts in texts)


def find(texts: Pointer, number: Value) -> Value:
    """The address of one of the packed texts."""
    function = texts.function
    cursor = Variable(texts.address())
    with function.loop(0, number), function.forever() as ended:
        byte = Pointer.at(cursor.get(), UINT8)[0]
        cursor.set(cursor.get() + 1)
        with function.when(byte.eq(0)):
            function.jump(ended)
    return cursor.get()


def write(function: Function, text: Value, details: Pointer, to: Value, size: Value) -> None:
    """Copy as much of a text as fits in `size` bytes, which is not 0, with its numbers put in."""
    source, cursor, detail = Variable(text), Variable(to), Variable(details.address())

    def put(byte: Value | int) -> None:
        with function.when((cursor.get() - to + 1).ne(size)):
            Pointer.at(cursor.get(), UINT8).store(byte)
            cursor.set(cursor.get() + 1)

    with function.forever() as ended:
        byte = Pointer.at(source.get(), UINT8)[0]
        source.set(source.get() + 1)
        with function.when(byte.eq(0)):
            function.jump(ended)
        with function.when(byte.ne(_DETAIL)):
            put(byte)
        with function.when(byte.eq(_DETAIL)):
            number = Pointer.at(detail.get(), INT64)[0]
            detail.set(detail.get() + 8)
            with function.when(number < 0):
                put(ord("-"))
            # By subtraction, since 32-bit processors would need a helper to divide.
            rest = Variable(abs(number).astype(UINT64))
            with function.loop(0, 19) as place:
                power = Variable(function.constant(1, UINT64))
                with function.loop(place, 18):
                    power.set(power.get() * 10)
                digit = Variable(function.constant(ord("0"), UINT8))
                with function.loop(0, 9):
                    fits = rest.get() >= power.get()
                    rest.set(where(fits, rest.get() - power.get(), rest.get()))
                    digit.set(digit.get() + fits.astype(UINT8))
                with function.when((abs(number).astype(UINT64) >= power.get()) | place.eq(18)):
                    put(digit.get())
    Pointer.at(cursor.get(), UINT8).store(0)
