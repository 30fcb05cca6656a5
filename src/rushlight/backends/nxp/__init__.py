"""NXP's Neutron NPU."""

from rushlight.backends.lazy import lazy_exports

_MODULES = {
    "NeutronBackend": "backend",
    "NeutronPartitioner": "partitioner",
    "NeutronQuantizer": "quantizer",
    "generate_neutron_compile_spec": "partitioner",
    "to_quantized_edge_program": "partitioner",
}
__all__ = list(_MODULES)
__getattr__ = lazy_exports(__name__, _MODULES)
