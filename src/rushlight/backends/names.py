"""The backends that `rushlight.export` takes by name."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rushlight.backends.arm.vela import TARGETS, EthosUCompileSpec
from rushlight.backends.nxp.payload import HEADERS
from rushlight.errors import ExportError, UnsupportedError

if TYPE_CHECKING:
    from rushlight.exir.backend import Partitioner

_NEUTRON = {"neutron": HEADERS[0], **{f"neutron-{header}": header for header in HEADERS[1:]}}
NAMES = ("xnnpack", *_NEUTRON, *TARGETS)


def partitioner_for(backend: object, allow_fallback: bool, host_graph: bool) -> Partitioner | None:
    from rushlight.backends import arm, nxp
    from rushlight.exir.backend import Partitioner

    options = {"allow_fallback": allow_fallback, "host_graph": host_graph}
    if not (backend is None or isinstance(backend, Partitioner) or backend in NAMES):
        raise UnsupportedError(
            f"backend must be one of {', '.join(NAMES)}, or an instance of a Partitioner, "
            f"not {backend!r}."
        )
    if isinstance(backend, str) and backend in _NEUTRON:
        specs = nxp.generate_neutron_compile_spec(header=_NEUTRON[backend])
        return nxp.NeutronPartitioner(specs, **options)
    if isinstance(backend, str) and backend in TARGETS:
        return arm.EthosUPartitioner(EthosUCompileSpec(backend), **options)
    if not all(options.values()):
        raise ExportError(
            "Forbidding fallbacks and leaving out the host graph need the name of an NPU as the "
            "backend. An NPU's partitioner takes those options itself."
        )
    if isinstance(backend, str):
        from rushlight.backends.xnnpack import XnnpackPartitioner

        return XnnpackPartitioner()
    return backend
