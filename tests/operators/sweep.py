"""Compares Rushlight with eager PyTorch on PyTorch's OpInfo samples.

    python tests/operators/sweep.py --journal sweep.jsonl [--samples 4] [--only REGEX]

Many samples share one exported module, and a module that fails is divided until the cause is
alone. Modules run in forked processes, so a signal does not end the sweep. Verdicts go to
the journal as they come, and a later run skips the samples that are in it.
"""

import argparse
import contextlib
import gc
import json
import logging
import math
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from rushlight.errors import UnsupportedError
from rushlight.exir.runnable import emitted, lowered
from rushlight.runtime.model import load_uncached

sys.path.insert(0, str(Path(__file__).parents[1]))
from operators.agreement import assert_agree, is_deterministic

RIGHT, REFUSED, WRONG, CRASHED = COUNTED = "right", "refused", "wrong", "crashed"
REJECTED = "rejected"
"""Eager PyTorch or `torch.export` does not take the sample, or what it exports does not run."""

OTHER_TYPES = (
    *(torch.float64, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
)
BATCH = 96
"""Samples in one module."""
SHIFT = 10 * BATCH
"""Samples in one process."""
PATIENCE = 120
"""Seconds of processor time for one module. A busy machine does not use them up."""


@dataclass
class Case:
    info: object
    dtype: torch.dtype
    number: int
    tree: object
    leaves: list

    @property
    def key(self):
        return f"{self.info.full_name} {str(self.dtype).removeprefix('torch.')} {self.number}"

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if torch.is_tensor(leaf)]

    def arguments(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return tree_unflatten(leaves, self.tree)

    def __call__(self, tensors):
        args, kwargs = self.arguments(tensors)
        return self.info.op(*args, **kwargs)


def _owned(tensor):
    """A method's inputs are values: they have strides, but no storage around them."""
    return tensor.detach().clone() if tensor.layout == torch.strided else tensor


def cases_of(info, dtype, seed, count):
    torch.manual_seed(seed)
    listed = list(enumerate(info.sample_inputs("cpu", dtype)))
    random.Random(f"{seed} {info.full_name} {dtype}").shuffle(listed)
    # In their own order, neighbours are alike, and so share kernels and fail together.
    for number, sample in sorted(listed[:count]):
        leaves, tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        case = Case(info, dtype, number, tree, tree_map_only(torch.Tensor, _owned, leaves))
        if is_deterministic(info, *case.arguments(case.tensors)):
            yield case


def types_of(info, seed, other_types):
    """The operator's main type, which is float32 if it can be, and then some others."""
    types = [t for t in (torch.float32, *OTHER_TYPES) if t in info.supported_dtypes("cpu")]
    others = random.Random(f"{seed} {info.full_name}").sample(types[1:], len(types[1:]))
    return types[:1] + others[:other_types]


def chosen_cases(options):
    """Every operator in its main type comes first, so that a run cut short has seen them all."""
    seed, (part, parts), chosen = options.seed, options.part, operators(options.only)
    if options.operators:
        chosen = random.Random(seed).sample(chosen, options.operators)
    types = [types_of(info, seed, options.other_types) for info in chosen]
    for turn, dtypes in enumerate(zip_longest(*types)):
        count = options.other_samples if turn else options.samples
        for place, (info, dtype) in enumerate(zip(chosen, dtypes, strict=True)):
            if dtype and (place + turn) % parts == part:
                yield from cases_of(info, dtype, seed, count)


class Sample(torch.nn.Module):
    def __init__(self, case, reject):
        super().__init__()
        self.case, self.reject = case, reject

    def forward(self, tensors):
        try:
            return tree_leaves(self.case(tensors))
        except Exception as error:
            self.reject(self.case, error)
            return []


class Batch(torch.nn.Module):
    """Each sample is a submodule, so that a refusal names it."""

    def __init__(self, cases, reject):
        super().__init__()
        self.samples = torch.nn.ModuleList(Sample(case, reject) for case in cases)

    def forward(self, inputs):
        return [sample(tensors) for sample, tensors in zip(self.samples, inputs, strict=True)]


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _inputs(cases):
    return [[_owned(tensor) for tensor in case.tensors] for case in cases]


def attempt(cases):
    """Verdicts by key. A sample with none must be tried again, in the groups that come second."""
    verdicts, expected = {}, {}

    def reject(case, error):
        verdicts[case.key] = REJECTED, _brief(error)

    for case, tensors in zip(cases, _inputs(cases), strict=True):
        try:
            expected[case.key] = tree_leaves(case(tensors))
        except Exception as error:
            reject(case, error)
    cases = [case for case in cases if case.key in expected]
    if not cases:
        return verdicts, []
    batch, failure, model = Batch(cases, reject), REJECTED, None
    try:
        program = torch.export.export(batch, (_inputs(cases),))
        failure = CRASHED
        # `rushlight.export` without its refusal of layers in training mode. It too loads the file.
        model = load_uncached(emitted(lowered(program)).buffer, threads=1)
        results = model(_inputs(cases))
    except Exception as error:
        left = [case.key for case in cases if case.key not in verdicts]
        if len(cases) > 1:
            named = {cases[int(n)].key for n in re.findall(r"samples\.(\d+)", str(error))}
            return verdicts, _divided(left, named)
        if failure == CRASHED and model is None and isinstance(error, UnsupportedError):
            failure = REFUSED
        elif failure == CRASHED and not _runs_in_pytorch(program, cases):
            failure = REJECTED
        return verdicts | dict.fromkeys(left, (failure, _brief(error))), []
    for case, result in zip(cases, results, strict=True):
        if case.key not in verdicts:
            try:
                assert_agree(case, result, expected[case.key])
                verdicts[case.key] = RIGHT, ""
            except Exception as error:
                verdicts[case.key] = WRONG, _brief(error)
    return verdicts, []


def _runs_in_pytorch(program, cases):
    try:
        program.module()(_inputs(cases))
    except Exception:
        return False
    return True


def _divided(keys, suspects):
    """Each suspect alone, then the rest of its operator. Without suspects, each operator."""
    operators = {key.split()[0] for key in suspects}
    groups = defaultdict(list)
    for key in keys:
        name = key.split()[0]
        if key in suspects:
            groups[key].append(key)
        else:
            groups[name if name in operators or not suspects else ""].append(key)
    return list(groups.values()) if len(groups) > 1 else list(batches(keys, math.isqrt(len(keys))))


def judge(cases):
    """Yield (key, verdict, detail) for each case. A signal ends a module that takes too long."""
    by_key = {case.key: case for case in cases}
    pending = list(batches(by_key, BATCH))[::-1]
    while pending:
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        verdicts, groups = attempt([by_key[key] for key in pending.pop()])
        yield from ((key, *verdict) for key, verdict in verdicts.items())
        pending += groups


def _send_verdicts(cases, sender):
    # Tracing makes so many objects that the default spends much of its time collecting.
    gc.set_threshold(200_000)
    for entry in judge(cases):
        sender.send(entry)


def isolated(cases):
    """`judge` in a forked process. If that dies, the cases that are left go to several."""
    left = {case.key: case for case in cases}
    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=_send_verdicts, args=(cases, sender))
    child.start()
    sender.close()
    with receiver, contextlib.suppress(EOFError):
        while True:
            key, verdict, detail = receiver.recv()
            del left[key]
            yield key, verdict, detail
    child.join()
    if len(cases) == 1 and left:
        yield cases[0].key, CRASHED, f"the process ended with {child.exitcode}"
    elif left:
        for group in _divided(list(left), set()):
            yield from isolated([left[key] for key in group])


def batches(items, size):
    items = iter(items)
    while batch := list(islice(items, size)):
        yield batch


def read_journal(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {key: (verdict, detail) for key, verdict, detail in map(json.loads, lines)}


def report(verdicts):
    totals = Counter(verdict for verdict, _ in verdicts.values())
    counted = sum(totals[each] for each in COUNTED)
    by_operator = defaultdict(list)
    for key, (verdict, detail) in verdicts.items():
        by_operator[key.split()[0]].append((verdict, key, detail))
    lines = []
    for name, found in by_operator.items():
        counts = Counter(verdict for verdict, _, _ in found)
        lines.append(f"{name}: {', '.join(f'{n} {verdict}' for verdict, n in counts.items())}")
        examples = {v: (key, text) for v, key, text in found if v not in (RIGHT, REJECTED)}
        lines += [f"    {v} {key}: {text}" for v, (key, text) in examples.items()]
    lines.append(", ".join(f"{totals[each]} {each}" for each in (*COUNTED, REJECTED)))
    lines.append(f"{totals[RIGHT] / max(counted, 1):.2%} of {counted} accepted samples are right")
    return "\n".join(lines)


def operators(pattern=""):
    from torch.testing._internal.common_methods_invocations import op_db

    return [info for info in op_db if re.search(pattern, info.full_name)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--journal", type=Path, required=True)
    parser.add_argument("--operators", type=int, help="how many to draw (default: all)")
    parser.add_argument("--samples", type=int, help="in float32, for each operator (default: all)")
    parser.add_argument("--other-types", type=int, help="for each operator (default: all)")
    parser.add_argument("--other-samples", type=int, help="in each of those (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="a pattern for the operators' names")
    parser.add_argument("--part", type=int, nargs=2, default=(0, 1), help="number N of M parts")
    parser.add_argument("--retry", nargs="*", default=[], choices=(*COUNTED, REJECTED))
    options = parser.parse_args()

    warnings.simplefilter("ignore")
    logging.disable()
    torch.set_num_threads(1)
    # Each of these would format the stack, for every operator or for every sample.
    torch.fx.config.do_not_emit_stack_traces = True
    torch.cuda.manual_seed_all = lambda seed: None
    known = read_journal(options.journal)
    done = {key for key, (verdict, _) in known.items() if verdict not in options.retry}
    cases = (case for case in chosen_cases(options) if case.key not in done)
    with tempfile.TemporaryDirectory() as cache, options.journal.open("a", 1) as journal:
        os.environ["RUSHLIGHT_CACHE"] = cache
        # Whatever is imported lazily is then imported once, and not in each process.
        attempt(list(cases_of(operators("^linspace$")[0], torch.float32, 0, 1)))
        # A collection would otherwise touch, and so copy, every page that a process inherits.
        gc.freeze()
        for shift in batches(cases, SHIFT):
            journal.writelines(json.dumps(entry) + "\n" for entry in isolated(shift))
    print(report(read_journal(options.journal)))


if __name__ == "__main__":
    main()
