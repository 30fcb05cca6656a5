"""What `inspect` reports about a program, as JSON and as text."""

import json
from collections import Counter
from dataclasses import asdict, astuple
from typing import Any

from rushlight.formats import schema
from rushlight.formats.delegation import Delegation
from rushlight.formats.metadata import METADATA_KEY, Extent, InputInfo, MethodInfo
from rushlight.formats.ptd import MARK_KEY
from rushlight.formats.pte import ProgramFile
from rushlight.formats.scalar_types import byte_size, numpy_dtype
from rushlight.formats.span import Span

_OUR_KEYS = METADATA_KEY, MARK_KEY
_PROPERTY_WIDTH = 64
_SCALARS = {schema.Int: "int", schema.Double: "float", schema.Bool: "bool", schema.String: "str"}


def summarize(file: ProgramFile) -> dict[str, Any]:
    file.verify()
    return {
        "file": file.name,
        "bytes": _sizes(file),
        "methods": [_method(file, plan) for plan in file.program.execution_plan],
        "properties": file.metadata.properties,
    }


def _sizes(file: ProgramFile) -> dict[str, int]:
    """Methods may share what they store, and it is counted once."""
    plans = file.program.execution_plan
    tensors = [v.val for plan in plans for v in plan.values if isinstance(v.val, schema.Tensor)]
    spans: dict[str, set[Span | None]] = {
        "weights": {file.tensor_span(tensor) for tensor in tensors},
        "delegates": {file.delegate_span(item) for plan in plans for item in plan.delegates},
        "named_data": {span for key, span in file.named_data.items() if key not in _OUR_KEYS},
    }
    external = {t.external_key: byte_size(t.scalar_type, t.sizes) for t in tensors}
    return {
        "file": len(file.data),
        **{part: sum(span.size for span in found if span) for part, found in spans.items()},
        "external_weights": sum(size for key, size in external.items() if key is not None),
    }


def _method(file: ProgramFile, plan: schema.ExecutionPlan) -> dict[str, Any]:
    info = file.metadata.methods.get(plan.name, MethodInfo())
    described = info.inputs or [InputInfo(f"input_{i}", None) for i in range(len(plan.inputs))]
    calls = [item.instr_args for chain in plan.chains for item in chain.instructions]
    names = [f"{item.name}.{item.overload}".removesuffix(".") for item in plan.operators]
    operators = Counter(names[c.op_index] for c in calls if isinstance(c, schema.KernelCall))
    delegates = Counter(
        plan.delegates[c.delegate_index].id for c in calls if isinstance(c, schema.DelegateCall)
    )
    return {
        "name": plan.name,
        "inputs": [
            _input(plan.values[index].val, port, info)
            for index, port in zip(plan.inputs, described, strict=True)
        ],
        "outputs": [
            _port(f"output_{i}", plan.values[index].val) for i, index in enumerate(plan.outputs)
        ],
        "operators": dict(operators.most_common()),
        "delegates": dict(delegates.most_common()),
        "planned_bytes": sum(plan.non_const_buffer_sizes[1:]),
        **({"delegation": delegation_summary(info.delegation)} if info.delegation else {}),
    }


def delegation_summary(report: Delegation) -> dict[str, Any]:
    return {"share": report.share, **asdict(report)}


def _port(name: str, value: schema.KernelTypes) -> dict[str, Any]:
    """A dynamic tensor's `shape` holds its upper bounds."""
    if not isinstance(value, schema.Tensor):
        return {"name": name, "type": _SCALARS.get(type(value), type(value).__name__)}
    return {
        "name": name,
        "type": "tensor",
        "dtype": numpy_dtype(value.scalar_type).name,
        "shape": value.sizes,
        "dynamic": value.shape_dynamism != schema.TensorShapeDynamism.STATIC,
    }


def _input(value: schema.KernelTypes, described: InputInfo, info: MethodInfo) -> dict[str, Any]:
    port = _port(described.name, value)
    if type(value) in _SCALARS:
        port["value"] = repr(astuple(value)[0])
    if described.shape is not None:
        port["minimum"], port["shape"] = (
            [_size(axis, info, end) for axis in described.shape] for end in ("minimum", "maximum")
        )
    return port


def _size(axis: int | Extent, info: MethodInfo, end: str) -> int:
    if isinstance(axis, int):
        return axis
    return axis.scale * getattr(info.symbols[axis.symbol], end) + axis.offset


def port_text(port: dict[str, Any]) -> str:
    if port["type"] != "tensor":
        return port["type"] + (f" = {port['value']}" if "value" in port else "")
    if "minimum" not in port:
        return f"{port['dtype']}{port['shape']}" + (" at most" if port["dynamic"] else "")
    bounds = zip(port["minimum"], port["shape"], strict=True)
    axes = [str(high) if low == high else f"{low}..{high}" for low, high in bounds]
    return f"{port['dtype']}[{', '.join(axes)}]"


def property_text(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _PROPERTY_WIDTH else text[: _PROPERTY_WIDTH - 3] + "..."
