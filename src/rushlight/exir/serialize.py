"""Laying an emitted program out as one `.pte` and a `.ptd` for each tag."""

from dataclasses import replace

from rushlight.errors import ExportError
from rushlight.exir.config import ExecutorchBackendConfig
from rushlight.exir.emit.external import external_name, tensors_of
from rushlight.exir.emit.output import EmitterOutput
from rushlight.formats import (
    Cord,
    DataEntry,
    DataPayload,
    DataSerializer,
    NamedDataStoreOutput,
    TensorLayout,
)
from rushlight.formats.checks import require_type
from rushlight.formats.cord import BytesLike
from rushlight.formats.metadata import METADATA_KEY
from rushlight.formats.named_data import data_of
from rushlight.formats.pte import write_program

_Entries = tuple[list[BytesLike], dict[str, DataEntry]]


def serialize_for_executorch(
    emitter_output: EmitterOutput,
    config: ExecutorchBackendConfig,
    data_serializer: DataSerializer,
    named_data_store: NamedDataStoreOutput | None = None,
) -> tuple[Cord, dict[str, Cord]]:
    """The `.pte`, and the external data by tag. No argument is changed and no data copied."""
    require_type(emitter_output, EmitterOutput, "emitter_output", "an EmitterOutput")
    require_type(config, ExecutorchBackendConfig, "config", "an ExecutorchBackendConfig")
    require_type(data_serializer, DataSerializer, "data_serializer", "a DataSerializer")
    store = named_data_store or NamedDataStoreOutput([], {}, {})
    require_type(store, NamedDataStoreOutput, "named_data_store", "a NamedDataStoreOutput")
    inside: list[_Entries] = [(store.buffers, store.pte_data)]
    if emitter_output.metadata is not None:
        inside.append(([emitter_output.metadata.to_bytes()], {METADATA_KEY: DataEntry(0, 1, None)}))
    pte = write_program(
        emitter_output.program,
        mutable_data=[buffer.storage for buffer in emitter_output.mutable_data or []],
        named_data=_payload(*inside),
        extract_delegate_segments=config.extract_delegate_segments,
        segment_alignment=config.segment_alignment,
        constant_tensor_alignment=config.constant_tensor_alignment,
        delegate_alignment=config.delegate_alignment,
    )

    layouts = {
        name: TensorLayout(tensor.scalar_type, tensor.sizes, tensor.dim_order)
        for tensor in tensors_of(emitter_output.program)
        if (name := external_name(tensor))
    }
    tensors = {
        tag: {name: DataEntry(index, 1, layouts.get(name)) for name, index in indices.items()}
        for tag, indices in (emitter_output.external_constant_map or {}).items()
    }
    return pte, {
        tag: data_serializer.serialize(
            _payload(
                (emitter_output.external_constant_buffer, tensors.get(tag, {})),
                (store.buffers, store.external_data.get(tag, {})),
            )
        )
        for tag in {**tensors, **store.external_data}
    }


def _payload(*sources: _Entries) -> DataPayload:
    """Only the buffers that the entries name, each once, in order of first mention."""
    kept: list[BytesLike] = []
    named: dict[str, DataEntry] = {}
    for buffers, entries in sources:
        indices: dict[int, int] = {}
        for key, entry in entries.items():
            data = data_of(entry, buffers, key)
            if key in named:
                if kept[named[key].buffer_index] != data:
                    raise ExportError(f"The key {key!r} names two different pieces of data.")
                continue
            if entry.buffer_index not in indices:
                indices[entry.buffer_index] = len(kept)
                kept.append(data)
            named[key] = replace(entry, buffer_index=indices[entry.buffer_index])
    return DataPayload(kept, named)
