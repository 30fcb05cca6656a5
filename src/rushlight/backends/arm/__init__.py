"""Arm's Ethos-U NPUs, through the Vela compiler."""

from rushlight.backends.lazy import lazy_exports

_MODULES = {
    "EthosUBackend": "backend",
    "EthosUCompileSpec": "vela",
    "EthosUPartitioner": "partitioner",
    "EthosUQuantizer": "partitioner",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
