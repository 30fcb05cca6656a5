"""Choosing the next token from its logits."""

import dataclasses
import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np

from rushlight.errors import ExecutionError, InputError


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, Integral) or int(value) < 0:
        raise InputError(f"{name} must be a whole number, 0 or more, not {value!r:.40}")


@dataclasses.dataclass(frozen=True)
class Sampling:
    """The steps apply in transformers' order: penalty, temperature, top-k, top-p."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)
        for name, rule, holds in (
            ("temperature", "0 or more", lambda x: 0 <= x < math.inf),
            ("top_p", "from 0 to 1", lambda x: 0 <= x <= 1),
            ("repetition_penalty", "above 0", lambda x: 0 < x < math.inf),
        ):
            if not isinstance(value := getattr(self, name), Real) or not holds(value):
                raise InputError(f"{name} must be a number, {rule}, not {value!r:.40}")

    def changed(self, **options: Any) -> Self:
        given = {name: value for name, value in options.items() if value is not None}
        if not self.temperature and given.keys() & {"top_k", "top_p"}:
            given.setdefault("temperature", 1.0)  # They would do nothing to a greedy choice.
        return dataclasses.replace(self, **given)

    def choose(self, logits: np.ndarray, history: Sequence[int], random: Any) -> int:
        """`random` is a `random.Random`."""
        if self.repetition_penalty != 1:
            logits, seen, penalty = logits.copy(), np.array(history), self.repetition_penalty
            logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise ExecutionError(f"the logits hold {logits[best]} after any repetition penalty")
        if not self.temperature:
            return best
        tokens, weights = self._candidates(logits, logits[best])
        totals = weights.cumsum(dtype=np.float64)
        return int(tokens[totals.searchsorted(random.random() * totals[-1])])

    def _candidates(self, logits: np.ndarray, greatest: float) -> tuple[Any, np.ndarray]:
        """Tokens and their weights. Only values are ever sorted, and only those that may count."""
        tokens: Any = range(len(logits))
        if 0 < self.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -self.top_k)[-self.top_k])
            logits = logits[tokens]
        temperature = np.float32(min(max(self.temperature, 1e-30), 1e30))
        with np.errstate(over="ignore"):
            weights = np.exp((logits - greatest) / temperature)
        if self.top_p == 1:
            return tokens, weights
        total = float(weights.sum())
        # All the weights below this floor add up to less than top-p leaves out.
        floor = min((1 - self.top_p) * total / len(weights), 1)
        ranked = np.sort(weights[weights >= floor])[::-1]
        last = ranked.cumsum(dtype=np.float64)[:-1].searchsorted(self.top_p * total)
        kept = np.flatnonzero(weights >= ranked[last])
        return (kept if isinstance(tokens, range) else tokens[kept]), weights[kept]
