"""How much a program may ask for, whoever wrote it."""

import os
from typing import NamedTuple

from rushlight.errors import InputError, LimitError

_VARIABLE = "RUSHLIGHT_LIMITS"
_GREATEST = 1 << 62


class Limits(NamedTuple):
    memory: int = 1 << 40
    """Bytes of activations, state, arguments and results, at their greatest sizes."""
    rank: int = 16
    instructions: int = 1_000_000
    """In all methods, with each item of a list and each node of an XNNPACK delegate."""
    nesting: int = 32
    """Branches and loops within each other."""
    loop_trips: int = 10_000_000
    """Of all loops, in one call."""
    work: int = 10**14
    """Elements computed and terms summed, in one call or while loading."""

    def check(self, name: str, needed: int, subject: str) -> None:
        """`subject` says what needs that much, as in "model.pte has 40 axes"."""
        if needed > getattr(self, name):
            raise LimitError(f"{subject}, {self.advice(name)}")

    def advice(self, name: str) -> str:
        return (
            f"and the limit {name!r} is {getattr(self, name):,}; if you trust the file, raise it "
            f"with limits=rushlight.Limits({name}=N) or {_VARIABLE}={name}=N"
        )


def chosen_limits(given: Limits | None = None) -> Limits:
    """The caller's, or else the environment's, or else the defaults."""
    limits = _from_environment() if given is None else given
    if not isinstance(limits, Limits):
        raise InputError(f"limits must be a rushlight.Limits, not {type(limits).__name__}")
    for name, value in limits._asdict().items():
        if not isinstance(value, int | float) or not 0 <= value <= _GREATEST:
            raise InputError(f"the limit {name!r} must be a number from 0 to 2**62, not {value!r}")
    return Limits(*map(int, limits))


def _from_environment() -> Limits:
    text = os.environ.get(_VARIABLE, "")
    try:
        pairs = (setting.split("=") for setting in text.split(",") if setting.strip())
        return Limits()._replace(**{name.strip(): float(n) for name, n in pairs})  # type: ignore[arg-type]
    except TypeError, ValueError:
        raise InputError(
            f"{_VARIABLE} must be like memory=2e9,loop_trips=1000, with names among "
            f"{', '.join(Limits._fields)}, but is {text!r}"
        ) from None
