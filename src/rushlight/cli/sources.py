"""What `export` and `compare` share: loading a PyTorch model, and keeping its libraries quiet."""

from __future__ import annotations

import io
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import TYPE_CHECKING

from rushlight.errors import Error
from rushlight.lazy import explaining_imports

if TYPE_CHECKING:
    from rushlight.sources import Source


def loaded_source(name: str) -> Source:
    from rushlight.sources import load_source

    return load_source(name)


def is_language_model(name: str) -> bool:
    from rushlight import sources

    return sources.is_language_model(name)


@contextmanager
def torch_messages(verbose: bool) -> Iterator[None]:
    with _tracebacks() if verbose else _quiet_libraries(), explaining_imports():
        yield


@contextmanager
def _quiet_libraries() -> Iterator[None]:
    """torch and transformers log pages that would bury our own message."""
    logging.disable()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)


@contextmanager
def _tracebacks() -> Iterator[None]:
    try:
        yield
    except Error:
        traceback.print_exc()
        raise
