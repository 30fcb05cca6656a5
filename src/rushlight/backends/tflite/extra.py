"""The packages of the `npu` extra, imported when they are first needed."""

from importlib import import_module
from typing import Any

from rushlight.errors import UnsupportedError


def require(module: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise UnsupportedError(
            f'{purpose} needs {error.name}. Install it: pip install "rushlight[npu]"'
        ) from error
