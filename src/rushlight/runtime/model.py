"""The short interface to running."""

from typing import Any

from rushlight.errors import InputError
from rushlight.runtime.external import DataSources, FileSource
from rushlight.runtime.program import Program


class Model:
    """A loaded program. Calling it calls its method "forward"."""

    def __init__(self, program: Program) -> None:
        artifact = program.executable.artifact
        self.methods = {name: program.load_method(name) for name in artifact.methods}
        self.properties: dict[str, Any] = artifact.properties
        self.threads, self.target = program.threads, program.target.name
        self._state = program.state
        self._forward = self.methods["forward"].__call__ if "forward" in self.methods else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward is None:
            raise InputError(
                f"there is no method 'forward'; call one of .methods: {[*self.methods]}"
            )
        return self._forward(*args, **kwargs)

    def reset(self) -> None:
        """Put all state back to its initial values."""
        self._state.reset()


def load(
    source: FileSource,
    threads: int | None = None,
    data: DataSources = None,
    target: str | None = None,
) -> Model:
    """Compile a `.pte`, given as a path or as bytes, or fetch its code from the cache.

    `data` names one or more `.ptd` files. The default is the one with the program's stem, or else
    the only one in its folder. `threads` defaults to the physical cores that the process may use,
    and `target` to the fastest that the processor can run.
    """
    return Model(Program(source, data, threads, target))
