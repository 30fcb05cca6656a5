"""Gathers the delegation report from what NPU backends noted on a program."""

from torch.export import ExportedProgram

from rushlight.exir.backend.lowered import get_lowered_submodules
from rushlight.formats.delegation import Delegation

PARTITION = "rushlight_partition"
"""The key of a `Partition` in a lowered module's `meta`."""
FALLBACK = "rushlight_fallback"
"""The key of a `Fallback` in a node's `meta`."""


def delegation_of(program: ExportedProgram) -> Delegation | None:
    modules = (lowered for _, lowered, _ in get_lowered_submodules(program.graph_module))
    partitions = [lowered.meta[PARTITION] for lowered in modules if lowered.meta.get(PARTITION)]
    fallbacks = [node.meta[FALLBACK] for node in program.graph.nodes if FALLBACK in node.meta]
    return Delegation(partitions, fallbacks) if partitions or fallbacks else None
