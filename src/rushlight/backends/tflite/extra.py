"""The packages of the `npu` extra, imported when they are first needed."""

from typing import Any

from rushlight import lazy


def require(module: str, purpose: str) -> Any:
    return lazy.require(module, purpose, "npu")
