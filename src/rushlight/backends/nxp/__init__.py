"""NXP's Neutron NPU."""

from rushlight.lazy import lazy_names

_MODULES = {
    "NeutronBackend": "backend",
    "NeutronPartitioner": "partitioner",
    "NeutronQuantizer": "quantizer",
    "generate_neutron_compile_spec": "partitioner",
    "to_quantized_edge_program": "partitioner",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
