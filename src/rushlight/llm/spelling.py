"""Finding the spellings of tokens in a text."""

import functools
import re


@functools.lru_cache(32)
def any_of(spellings: frozenset[str]) -> re.Pattern[str]:
    """Matches the longest. Its `split` gives the spellings at the odd places."""
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
