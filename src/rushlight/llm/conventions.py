"""How the files of ExecuTorch's, Optimum's and transformers' exporters take tokens.

All have `forward(tokens[1, n])`, which gives logits for the last token or for each. With a cache
it also takes the first token's position, or each token's.
"""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from rushlight.errors import ExecutionError, InputError, UnsupportedError
from rushlight.llm.feeding import Feeder
from rushlight.runtime.model import Model

_LONGEST_CONTEXT = 1 << 20


def constants(model: Model, *names: str) -> list[int]:
    """The integers that those of these methods return which the file has."""
    methods = (model.methods[name] for name in names if name in model.methods)
    results = (
        result for each in methods if not each.signature.inputs for result in each.execute([])
    )
    return [n for result in results for n in np.ravel(result).tolist() if type(n) is int]


def is_language_model(model: Model) -> bool:
    if "forward" not in model.methods:
        return False
    signature = model.methods["forward"].signature
    if any(port.dtype not in ("int32", "int64") for port in signature.inputs):
        return False
    match [port.shape for port in signature.inputs], [port.shape for port in signature.outputs]:
        case [(1, count)] | [(1, count), (_,)], [(1, *rows, vocabulary)]:
            return count > 0 and vocabulary > 0 and rows in ([], [1], [count])
    return False


def feeder_for(model: Model) -> Feeder:
    cached = len(model.methods["forward"].signature.inputs) == 2
    return _Cached(model) if cached else _Uncached(model)


class _Feeder:
    def __init__(self, model: Model) -> None:
        self._model, self._forward = model, model.methods["forward"]
        self._ports, (logits,) = self._forward.signature.inputs, self._forward.signature.outputs
        self._chunk, self._least = self._ports[0].shape[1], self._ports[0].minimum[1]
        self._every_row = logits.shape[1:-1] == (self._chunk,)
        self.vocabulary = logits.shape[-1]
        self._tokens: list[int] = []

    def _call(self, *inputs: Sequence[object]) -> np.ndarray:
        arrays = [np.array(x, port.dtype) for x, port in zip(inputs, self._ports, strict=True)]
        (logits,) = self._forward.execute(arrays)
        return logits.reshape(-1, self.vocabulary).astype(np.float32, copy=False)


class _Uncached(_Feeder):
    """Each call reads the whole text."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.context = self._chunk
        if self._least > 1 and not self._every_row:
            raise UnsupportedError(
                f"this model scores only the last of exactly {self._chunk} tokens; export it with "
                "use_kv_cache, enable_dynamic_shape or generate_full_logits"
            )

    def feed(self, tokens: Sequence[int], start: int, all_rows: bool = False) -> np.ndarray:
        self._tokens[start:] = tokens
        text, end = self._tokens, len(self._tokens)
        first = start if all_rows else end - 1
        if self._every_row:  # No row depends on the padding that follows it.
            return self._call([text + [0] * (self._least - end)])[first:end]
        return np.concatenate([self._call([text[: last + 1]]) for last in range(first, end)])


class _Cached(_Feeder):
    """Ring buffers and recurrent layers cannot take a token back, and a file does not say whether
    it has any. So the state only moves forward, and going back means starting again."""

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        if self._least > 1:
            raise UnsupportedError(
                f"this model takes exactly {self._chunk} tokens a call, so it cannot add one; "
                "export it with enable_dynamic_shape, or for one token"
            )
        self._position: int | None = 0
        """How many tokens the state has taken, if that is certain."""
        stated = constants(model, "get_max_context_len")
        self.context = stated[0] if stated else self._capacity()

    def _capacity(self) -> int:
        """Optimum's length may exceed the cache's, and transformers gives none."""

        def is_refused(position: int) -> bool:
            try:
                self._step([0], position)
            except ExecutionError, InputError:
                if position == 0:
                    raise
                return True
            return False

        self._position = None
        limit = min([*constants(self._model, "get_max_seq_len"), _LONGEST_CONTEXT])
        if is_refused(limit - 1):
            return bisect_left(range(limit), True, key=is_refused)
        return limit

    def _step(self, tokens: Sequence[int], start: int) -> np.ndarray:
        count = len(tokens) if self._ports[1].shape[0] > 1 else 1
        return self._call([tokens], range(start, start + count))

    def feed(self, tokens: Sequence[int], start: int, all_rows: bool = False) -> np.ndarray:
        self._tokens[start:] = tokens
        position, self._position, end = self._position, None, len(self._tokens)
        if position != start:
            self._model.reset()
            position = 0
        first, rows = start if all_rows else end - 1, []
        # A ring holds two windows, and a call may fill it. Once it wraps, a call of more than
        # one window would overwrite keys that its own first tokens need.
        step = self._chunk if end <= self._chunk else self._chunk // 2 + 1
        while position < end:
            # A file that scores only its last token must stop at each one that is wanted.
            stop = min(position + step, end if self._every_row else max(first, position) + 1)
            logits = self._step(self._tokens[position:stop], position)
            if stop > first:
                rows.append(logits[first - stop :])
            position = stop
        self._position = end
        return np.concatenate(rows)
