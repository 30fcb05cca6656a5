"""Imports on first use, and what to say when a library is missing or broken."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from traceback import walk_tb
from typing import Any

from rushlight.errors import Error, ExportError, UnsupportedError, needs_extra

_EXPORT_EXTRA = ("torch", "torchao", "transformers")


def lazy_names(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. It gives submodules, and each name that `modules` places."""

    def find(name: str) -> Any:
        if name in modules:
            with explaining_imports():
                return getattr(import_module(f"{package}.{modules[name]}"), name)
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            with explaining_imports():
                return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def require(module: str, purpose: str, extra: str) -> Any:
    """A module that one of Rushlight's extras installs."""
    try:
        return import_module(module)
    except Exception as error:
        library = _top(module)
        if _missing(error) == library:
            raise UnsupportedError(needs_extra(purpose, library, extra)) from error
        raise UnsupportedError(_broken(library, error)) from error


@contextmanager
def explaining_imports() -> Iterator[None]:
    """Name a library that is missing or broken. Some import their parts long after they load."""
    try:
        yield
    except Error as error:  # Its words may blame the model for a part that failed to import.
        if (libraries := _importing(error)) and libraries[0] in _EXPORT_EXTRA:
            raise ExportError(_broken(libraries[0], error)) from error
        raise
    except Exception as error:
        if (missing := _missing(error)) in _EXPORT_EXTRA:
            raise ExportError(needs_extra("exporting", missing, "export")) from error
        if libraries := _importing(error):
            kind = ExportError if libraries[0] in _EXPORT_EXTRA else UnsupportedError
            raise kind(_broken(libraries[0], error)) from error
        raise


def _top(module: str) -> str:
    return module.partition(".")[0]


def _missing(error: BaseException) -> str | None:
    """The library, if all of it is absent."""
    if not isinstance(error, ModuleNotFoundError) or not error.name:
        return None
    with suppress(ImportError, ValueError):
        return None if find_spec(_top(error.name)) else _top(error.name)
    return None


def _causes(error: BaseException) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error.__cause__ else [error]


def _importing(error: BaseException) -> list[str]:
    """The libraries that were being imported when this was raised, the outermost first."""
    frames = (frame for each in _causes(error) for frame, _ in walk_tb(each.__traceback__))
    modules = (frame.f_globals for frame in frames if frame.f_code.co_name == "<module>")
    libraries = [_top(module.get("__name__", "")) for module in modules]
    if isinstance(error, ImportError) and error.name and not _missing(error):
        libraries.append(_top(error.name))  # It lacks a module or a name.
    return [each for each in libraries if each not in (__package__, "__main__")]


def _broken(library: str, error: BaseException) -> str:
    cause, innermost = _causes(error)[-1], [library, *_importing(error)][-1]
    place = "" if innermost == library else f", in {innermost}"
    return f"{library} is installed, but fails to import{place}: {type(cause).__name__}: {cause}"
