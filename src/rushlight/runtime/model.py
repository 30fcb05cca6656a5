"""The short interface to running."""

import copy
from typing import Any

from rushlight.errors import InputError
from rushlight.limits import Limits
from rushlight.runtime.external import DataSources, FileSource
from rushlight.runtime.method import Method
from rushlight.runtime.program import Program


class _NoSuchMethod(InputError, KeyError):
    __str__ = InputError.__str__


class _Methods(dict[str, Method]):
    def __missing__(self, name: str) -> Method:
        raise _NoSuchMethod(f"there is no method {name!r}; `methods` has {list(self)}")


class Model:
    """A loaded program. Calling it calls its method "forward".

    It pickles with its state, and is compiled again for the processor that unpickles it.
    """

    def __init__(self, program: Program) -> None:
        artifact = program.executable.artifact
        program.require_data_used()
        self._state = program.state
        self.methods = _Methods({name: Method(name, self._state) for name in artifact.methods})
        self.properties: dict[str, Any] = artifact.properties

    @property
    def threads(self) -> int:
        return self._state.instance.executable.threads

    @property
    def target(self) -> str:
        return self._state.instance.executable.artifact.target

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.methods["forward"].call(args, kwargs)

    def reset(self) -> None:
        """Put all state back to its initial values."""
        self._state.reset()

    def clone(self) -> Model:
        """Another model over the same code and weights, which can run while this one does.

        It has its own activations, and starts with a copy of this one's state.
        """
        return copy.deepcopy(self)


def load(
    source: FileSource,
    threads: int | None = None,
    data: DataSources = None,
    target: str | None = None,
    limits: Limits | None = None,
) -> Model:
    """Compile a `.pte`, given as a path or as bytes, or fetch its code from the cache.

    `data` names one or more `.ptd` files. The default is the one with the program's stem, or else
    the only one in its folder. `threads` defaults to the fast physical cores that the process may
    use, and is capped at its processors. `target` defaults to the fastest that this one can run.
    `limits` bounds what the program may ask for.
    """
    return Model(Program(source, data, threads, target, limits=limits))


def load_uncached(source: FileSource, threads: int | None = None) -> Model:
    """As `load`, for a program that will not be loaded again: it stays out of the compile cache."""
    return Model(Program(source, threads=threads, use_cache=False))
