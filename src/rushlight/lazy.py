"""Names that a package offers, but imports only when they are used."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rushlight.errors import ExportError, needs_extra

_EXPORT_EXTRA = ("torch", "torchao", "transformers")


def lazy_names(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """The package's `__getattr__`. It gives submodules, and each name that `modules` places."""

    def find(name: str) -> Any:
        if name in modules:
            return getattr(_imported(f"{package}.{modules[name]}"), name)
        if name.isidentifier() and not name.startswith("_") and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def _imported(module: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        library = str(error.name).partition(".")[0]
        if library not in _EXPORT_EXTRA:
            raise
        raise ExportError(needs_extra("exporting", library, "export")) from error
