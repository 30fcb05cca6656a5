"""From a file to a session."""

from rushlight import runtime
from rushlight.errors import InputError
from rushlight.formats.files import FilePath, map_file
from rushlight.llm.feeding import RowFeeder
from rushlight.llm.session import Session
from rushlight.llm.settings import SETTINGS, TOKENIZER, Settings
from rushlight.llm.tokenizer import JsonTokenizer, Tokenizer
from rushlight.runtime.external import DataSources, FileSource


def load(
    path: FileSource,
    threads: int | None = None,
    tokenizer: FilePath | None = None,
    data: DataSources = None,
) -> Session:
    """Open a language model. `tokenizer` names a tokenizer's file, to use in place of its own."""
    chosen = None if tokenizer is None else _read_tokenizer(tokenizer)
    model = runtime.load(path, threads, data)
    if SETTINGS not in model.properties:
        raise InputError(
            "this file is not a language model; `rushlight export` makes one "
            "from a causal model's Hugging Face name or folder"
        )
    settings = Settings.from_property(model.properties[SETTINGS])
    chosen = chosen or JsonTokenizer.unpack(model.properties.get(TOKENIZER, ""))
    return Session(RowFeeder(model, settings.context), chosen, settings)


def _read_tokenizer(path: FilePath) -> Tokenizer:
    return JsonTokenizer(bytes(map_file(path)), str(path))
