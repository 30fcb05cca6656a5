"""Arm's Ethos-U NPUs, through the Vela compiler."""

from rushlight.lazy import lazy_names

_MODULES = {
    "EthosUBackend": "backend",
    "EthosUCompileSpec": "vela",
    "EthosUPartitioner": "partitioner",
    "EthosUQuantizer": "partitioner",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
