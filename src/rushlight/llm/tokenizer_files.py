"""A tokenizer that comes apart from its model, and what the files beside it say."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rushlight.errors import FormatError, InputError
from rushlight.formats.files import FilePath, read_file, require_path
from rushlight.llm.sampling import Sampling, require_count
from rushlight.llm.settings import Settings
from rushlight.llm.tokenizer import JsonTokenizer, Tokenizer
from rushlight.llm.tokenizer_models import AddedToken, SentencePieceTokenizer, TiktokenTokenizer

_NAMES = ("tokenizer.json", "tokenizer.model")
_OTHER_TEMPLATES = "additional_chat_templates"
# Each may open with a byte-order mark.
_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*(?=\{\s*\")")
_TIKTOKEN = re.compile(rb"(\xef\xbb\xbf)?\s*[\w+/]+=* \d+\s")
_SENTENCEPIECE = re.compile(rb"\n.\n", re.DOTALL)


class TokenizerFiles:
    """`path` is a Hugging Face folder or a file. One of the usual name stands for its folder."""

    tokenizer: Tokenizer
    size: int
    _special: Mapping[str, int]

    def __init__(self, path: FilePath) -> None:
        require_path(path, "the tokenizer")
        self.path = path = _tokenizer_file(Path(path))
        self._config = self._beside("special_tokens_map.json") | self._beside(
            "tokenizer_config.json"
        )
        definition, name = read_file(path), str(path)
        if opening := _JSON.match(definition):
            self.tokenizer = own = JsonTokenizer(definition[opening.end() :], name)
            added = own.backend.get_added_tokens_decoder().items()
            self._special = {token.content: n for n, token in added if token.special}
            self.size = own.backend.get_vocab_size()
            return
        model: TiktokenTokenizer | SentencePieceTokenizer
        if _TIKTOKEN.match(definition):
            model = TiktokenTokenizer(definition, name)
        elif _SENTENCEPIECE.match(definition):
            model = SentencePieceTokenizer(definition, name, self._added_tokens())
        else:
            raise FormatError(
                f"{name} is not a tokenizer.json in UTF-8, or a tiktoken or SentencePiece model"
            )
        self.tokenizer, self.size, self._special = model, model.size, model.special

    def check_fits(self, vocabulary: int) -> None:
        """Models pad their vocabularies. A tiktoken file of another size is not Llama 3's."""
        slack = 0 if isinstance(self.tokenizer, TiktokenTokenizer) else max(vocabulary // 10, 256)
        if abs(self.size - vocabulary) > slack:
            raise InputError(
                f"{self.path} has {self.size:,} tokens, and the model has {vocabulary:,}; "
                "give the model's own tokenizer.json"
            )

    def settings(self, context: int, stop_tokens: list[int]) -> Settings:
        """With no word of which tokens end a text, every special token does."""
        generation = self._beside("generation_config.json")
        named = self._named_tokens()
        listed = generation.get("eos_token_id")
        ends = [*(listed if isinstance(listed, list) else [listed]), *stop_tokens]
        ends.append(self._special.get(named.get("eos_token", "")))
        stops = [token for token in ends if token is not None] or self._special.values()
        try:
            for token in stops:
                require_count("eos_token_id", token)
            sampling = default_sampling(generation)
        except InputError as error:
            raise FormatError(f"{self.path.with_name('generation_config.json')}: {error}") from None
        settings = Settings(context, sorted(set(stops)), special_tokens=named, sampling=sampling)
        return settings.with_templates(self._template_files() or self._configured_templates())

    def _named_tokens(self) -> dict[str, str]:
        tokens = {name: token for name, token in self._config.items() if name.endswith("_token")}
        for key in ("model_specific_special_tokens", "extra_special_tokens"):
            if isinstance(more := self._config.get(key), dict):
                tokens |= more
        return {name: text for name, token in tokens.items() if (text := _content(token))}

    def _template_files(self) -> dict[str, str]:
        others = sorted(self.path.with_name(_OTHER_TEMPLATES).glob("*.jinja"))
        names = {"default": "chat_template.jinja"}
        names |= {each.stem: f"{_OTHER_TEMPLATES}/{each.name}" for each in others}
        return {name: text for name, file in names.items() if (text := self._text(file))}

    def _configured_templates(self) -> dict[str, str]:
        match self._config.get("chat_template"):
            case str(template):
                return {"default": template}
            case dict(named):
                pairs = list(named.items())
            case list(listed):
                entries = (each for each in listed if isinstance(each, dict))
                pairs = [(each.get("name"), each.get("template")) for each in entries]
            case _:
                return {}
        return {str(name): template for name, template in pairs if isinstance(template, str)}

    def _added_tokens(self) -> list[AddedToken]:
        listed = self._config.get("added_tokens_decoder")
        pairs = listed.items() if isinstance(listed, dict) else ()
        return [
            AddedToken(
                int(n), text, not isinstance(token, dict) or token.get("special") is not False
            )
            for n, token in pairs
            if n.isdecimal() and (text := _content(token))
        ]

    def _text(self, name: str) -> str | None:
        path = self.path.parent / name
        if self.path.name not in _NAMES or not path.exists():
            return None
        try:
            return str(read_file(path), "utf-8-sig")
        except UnicodeDecodeError as error:
            raise FormatError(f"{path} is not UTF-8: {error}") from None

    def _beside(self, name: str) -> dict[str, Any]:
        text, path = self._text(name), self.path.with_name(name)
        try:
            found = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{path} is not JSON: {error}") from None
        if not isinstance(found, dict):
            raise FormatError(f"{path} must hold a JSON object")
        return found


def _tokenizer_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    for name in _NAMES:
        if (path / name).exists():
            return path / name
    raise InputError(f"{path} has no {' or '.join(_NAMES)}")


def _content(token: Any) -> str:
    """A configuration gives a token as its text, or as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def default_sampling(generation: Mapping[str, Any]) -> Sampling:
    """What transformers would do with this generation configuration."""
    sampling = Sampling().changed(repetition_penalty=generation.get("repetition_penalty"))
    if not generation.get("do_sample"):
        return sampling
    given = {name: generation.get(name) for name in ("temperature", "top_k", "top_p")}
    return sampling.changed(temperature=1.0, top_k=50).changed(**given)
