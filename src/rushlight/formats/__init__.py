"""Bytes to dataclasses and back: programs (`.pte`) and their external data (`.ptd`)."""

from typing import TYPE_CHECKING

from rushlight.lazy import lazy_names

if TYPE_CHECKING:
    from rushlight.formats.cord import Cord as Cord
    from rushlight.formats.layout import TensorLayout as TensorLayout
    from rushlight.formats.named_data import DataEntry as DataEntry
    from rushlight.formats.named_data import DataPayload as DataPayload
    from rushlight.formats.named_data import DataSerializer as DataSerializer
    from rushlight.formats.named_data import NamedDataStore as NamedDataStore
    from rushlight.formats.named_data import NamedDataStoreOutput as NamedDataStoreOutput
    from rushlight.formats.ptd import FlatTensorConfig as FlatTensorConfig
    from rushlight.formats.ptd import FlatTensorSerializer as FlatTensorSerializer

# Imported on first use, so that a warm start pays only for the submodules that it needs.
_MODULES = {
    "Cord": "cord",
    "DataEntry": "named_data",
    "DataPayload": "named_data",
    "DataSerializer": "named_data",
    "FlatTensorConfig": "ptd",
    "FlatTensorSerializer": "ptd",
    "NamedDataStore": "named_data",
    "NamedDataStoreOutput": "named_data",
    "TensorLayout": "layout",
}
__all__ = list(_MODULES)
__getattr__ = lazy_names(__name__, _MODULES)
