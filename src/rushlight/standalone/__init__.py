"""A program as a library of its own, for C, phones, microcontrollers and browsers."""

from rushlight.standalone.building import Report, build
from rushlight.standalone.platforms import PLATFORMS

__all__ = ["PLATFORMS", "Report", "build"]
