"""The packages of the `npu` extra, imported when they are first needed."""

from importlib import import_module
from typing import Any

from rushlight.errors import UnsupportedError, needs_extra


def require(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UnsupportedError(needs_extra(purpose, error.name, "npu")) from error
