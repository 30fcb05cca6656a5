"""What is measured of Rushlight's language model, each in a process of its own."""

import time
from statistics import median

import numpy as np

from benchmarks import measurements


def export(model: str, path: str) -> None:
    from rushlight import llm

    llm.export(model, quantize="int4").save(path)


def speed(path: str, threads: int, prompt: int, generated: int, depth: int, repeats: int) -> float:
    """Median tokens a second. As in llama-bench, the tokens are random and none is sampled."""
    from rushlight import llm

    feeder = llm.load(path, threads).feeder
    count = prompt + generated
    tokens = np.random.default_rng(0).integers(feeder.vocabulary, size=depth + count).tolist()
    feeder.feed(tokens[: depth or prompt or 1], 0)  # It also warms up.
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        if prompt:
            feeder.feed(tokens[depth : depth + prompt], depth)
        for position in range(depth + prompt, depth + count):
            feeder.feed(tokens[position : position + 1], position)
        seconds.append(time.perf_counter() - start)
    return count / median(seconds)


def perplexity(path: str, chunks: list[list[int]]) -> float:
    from benchmarks import perplexity
    from rushlight import llm

    return perplexity.perplexity(llm.load(path).logits, chunks)


def peak_bytes(path: str) -> int:
    """Over loading, and a reply that follows a prompt of half the context."""
    from rushlight import llm

    session = llm.load(path)
    "".join(session.generate(range(session.context // 2), max_tokens=16))
    return measurements.peak_bytes()


def sizes(path: str) -> dict[str, int]:
    import rushlight

    method = rushlight.load(path).methods["forward"]
    cache = sum(storage.nbytes for storage in method.state.values())
    return {"weights": method.weight_bytes, "cache": cache}


def bandwidth(threads: int, working_set: int) -> float:
    from rushlight.runtime.peaks import Peaks

    return Peaks(threads).bytes_per_second(working_set)
