"""Runs a file that has just been exported against the PyTorch that it came from."""

from rushlight.verification.checking import verify
from rushlight.verification.loading import check_loading

__all__ = ["check_loading", "verify"]
