"""Delegates, one folder each."""

from rushlight.lazy import lazy_names

__getattr__ = lazy_names(__name__, {})
