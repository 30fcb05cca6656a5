"""Stand-ins for the characters of a caller's text that could be part of a control token."""

import functools
import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

from rushlight.llm.spelling import any_of

_PUNCTUATION = re.compile(r"[^\w\s]")
_FIRST_STAND_IN = 0x2800


class Mask:
    """Swaps the tokens' punctuation for characters that are not `taken`, one for one."""

    def __init__(self, tokens: frozenset[str], taken: str) -> None:
        self._tokens = tokens
        characters, self._parts = _telltale_parts(tokens)
        stand_ins = "".join(c for _, c in zip(characters, _stand_ins(taken), strict=False))
        self._hiding = str.maketrans(characters, stand_ins)
        revealing = str.maketrans(stand_ins, characters)
        self._revealed = functools.lru_cache(1024)(lambda text: text.translate(revealing))

    def hide(self, value: Any, but: Collection[str] = ()) -> Any:
        kept = any_of(frozenset(but))

        def hide_text(text: str) -> str:
            pieces = kept.split(text)
            pieces[::2] = [self._parts.sub(self._swap, piece) for piece in pieces[::2]]
            return "".join(pieces)

        return _map_texts(hide_text, value)

    def _swap(self, found: re.Match[str]) -> str:
        return found[0].translate(self._hiding)

    def reveal(self, value: Any) -> Any:
        return _map_texts(self._revealed, value)

    def tokens_in(self, value: Any) -> list[str]:
        return any_of(self._tokens).findall(str(value))

    def apply(self, function: Callable[..., Any], subject: Any, *rest: Any) -> Any:
        """What the function gives for the true texts, but still masked."""
        rest = tuple(list(each) if isinstance(each, Iterator) else each for each in rest)
        true_arguments = self.reveal((subject, *rest))
        truth = function(*true_arguments)
        if true_arguments == (subject, *rest) or isinstance(truth, int):
            return truth
        # The first argument may be a pattern, as for `replace`, which the subject holds masked.
        for arguments in (rest, (*self.hide(rest[:1]), *rest[1:])):
            result = function(subject, *arguments)
            if isinstance(result, Iterator | bytes) or self.reveal(result) == truth:
                return result
        if isinstance(subject, str) and isinstance(truth, list | tuple):
            with suppress(TypeError, ValueError):
                return type(truth)(self._pieces(subject, truth))
        own = self.tokens_in(function(subject, *rest))
        if own and own != self.tokens_in(truth):
            raise ValueError("the result has both the template's tokens and the caller's")
        return self.hide(truth, but=own)

    def _pieces(self, masked: str, true_pieces: Collection[str]) -> Iterator[str]:
        """The parts of a masked text that lie where the true text was split."""
        text, end = self.reveal(masked), 0
        for piece in true_pieces:
            start = text.index(piece, end)
            end = start + len(piece)
            yield masked[start:end]


@functools.lru_cache(8)
def _telltale_parts(tokens: frozenset[str]) -> tuple[str, re.Pattern[str]]:
    """The characters to swap, and where: all of a token's punctuation, or all of a plain word."""
    punctuation = frozenset(_PUNCTUATION.findall("".join(tokens)))
    words = {token for token in tokens if not _PUNCTUATION.search(token)}
    return "".join(sorted(punctuation.union(*words))), any_of(punctuation | words)


def _stand_ins(taken: str) -> Iterator[str]:
    """Characters that `repr`, `strip` and `lower` leave alone."""
    used = set(taken)
    for character in map(chr, range(_FIRST_STAND_IN, sys.maxunicode)):
        caseless = character.lower() == character.upper()
        if character.isprintable() and caseless and character not in used:
            yield character


def _map_texts(change: Callable[[str], str], value: Any) -> Any:
    match value:
        case str():
            return type(value)(change(str(value)))
        case dict():
            return {_map_texts(change, k): _map_texts(change, v) for k, v in value.items()}
        case list() | tuple() if type(value) in (list, tuple):
            return type(value)(_map_texts(change, item) for item in value)
    return value
