"""Keeps PyTorch and its libraries quiet, for `export` and `compare`."""

import io
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

from rushlight.errors import Error
from rushlight.lazy import explaining_imports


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
