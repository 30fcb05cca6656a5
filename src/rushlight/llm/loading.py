"""From a file to a session."""

from dataclasses import replace

from rushlight import runtime
from rushlight.errors import InputError
from rushlight.formats.files import FilePath
from rushlight.limits import Limits
from rushlight.llm import conventions
from rushlight.llm.feeding import RowFeeder
from rushlight.llm.session import Session
from rushlight.llm.settings import SETTINGS, TOKENIZER, Settings
from rushlight.llm.tokenizer import JsonTokenizer
from rushlight.llm.tokenizer_files import TokenizerFiles
from rushlight.runtime.external import DataSources, FileSource
from rushlight.runtime.model import Model


def load(
    path: FileSource,
    threads: int | None = None,
    tokenizer: FilePath | None = None,
    data: DataSources = None,
    limits: Limits | None = None,
) -> Session:
    """Open a language model, ours or ExecuTorch's.

    `tokenizer` names a Hugging Face folder, a `tokenizer.json` or a `tokenizer.model`.
    ExecuTorch's files need one. Ours carry their own, which it replaces.
    """
    files = None if tokenizer is None else TokenizerFiles(tokenizer)
    model = runtime.load(path, threads, data, limits=limits)
    return _ours(model, files) if SETTINGS in model.properties else _executorchs(model, files)


def _ours(model: Model, files: TokenizerFiles | None) -> Session:
    settings = Settings.from_property(model.properties[SETTINGS])
    feeder = RowFeeder(model, settings.context)
    if files is None:
        return Session(feeder, JsonTokenizer.unpack(model.properties.get(TOKENIZER, "")), settings)
    files.check_fits(feeder.vocabulary)
    given = files.settings(settings.context, settings.stop_tokens)
    if given.templates:
        settings = replace(given, sampling=settings.sampling, float32_cache=settings.float32_cache)
    return Session(feeder, files.tokenizer, settings)


def _executorchs(model: Model, files: TokenizerFiles | None) -> Session:
    if not conventions.is_language_model(model):
        raise InputError(
            "this file is not a language model, whose `forward` takes tokens and gives logits; "
            "`rushlight export` makes one from a causal model's Hugging Face name or folder"
        )
    if files is None:
        raise InputError(
            "this file carries no tokenizer; give the model's Hugging Face folder, tokenizer.json "
            "or tokenizer.model, with --tokenizer or tokenizer="
        )
    feeder = conventions.feeder_for(model)
    files.check_fits(feeder.vocabulary)
    stops = [n for n in conventions.constants(model, "get_eos_ids", "get_eos_id") if n >= 0]
    return Session(feeder, files.tokenizer, files.settings(feeder.context, stops))
