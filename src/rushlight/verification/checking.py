"""Calls the file and PyTorch alike, and judges what differs."""

import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram

from rushlight.errors import Error, ExportError, ExportWarning
from rushlight.exir import ExecutorchProgramManager, agreement, graphs, randomness
from rushlight.exir.capturing import Captured
from rushlight.exir.edge import to_edge_program
from rushlight.exir.examples import Example
from rushlight.exir.interpreter import GraphRun, fails
from rushlight.exir.modules.eager import Run
from rushlight.exir.ranges.coverage import coverage_of, traces_of
from rushlight.runtime import Model
from rushlight.verification import calls, layers, quantized, wording
from rushlight.verification.loading import loaded
from rushlight.verification.running import file_run

type Programs = dict[str, ExportedProgram]

_WAY_OUT = "To export it all the same, pass verify=False."


def verify(
    program: ExecutorchProgramManager, captured: Captured, rounded: Programs | None = None
) -> dict[str, float]:
    """Raise `ExportError` where the file is wrong.

    `rounded` are the programs as quantized, if they are. The result is then the greatest
    relative error of each float result.
    """
    model, errors = loaded(program), dict[str, float]()
    for name in captured.methods:
        check = _MethodCheck(name, program, captured, rounded, model)
        check.run()
        prefix = f"{name}: " if len(captured.methods) > 1 else ""
        errors |= {prefix + result: error for result, error in check.errors.items()}
    return errors


class _MethodCheck:
    def __init__(
        self,
        name: str,
        program: ExecutorchProgramManager,
        captured: Captured,
        rounded: Programs | None,
        model: Model | None,
    ) -> None:
        self._name, self._module, self._model = name, captured.module, model
        lowered = traces_of(name, program._programs)
        self._lowered, names = list(lowered.values()), list(lowered)
        self._traces = [captured.programs[each] for each in names]
        self._quantized = rounded and [rounded[each] for each in names]
        self._example = captured.example or Example.of_program(self._traces[0])
        self._coverage = coverage_of(self._lowered[0])
        self._input_names = self._coverage.declaration.input_names
        self._has_state = any(graphs.mutated_names(each) for each in self._lowered)
        delegates = {d.id for p in program.executorch_program.execution_plan for d in p.delegates}
        # Another runtime's arithmetic may be as coarse as float16. XNNPACK's we do ourselves.
        is_foreign = bool(delegates - {"XnnpackBackend"})
        self._noise = agreement.FLOAT16_NOISE if is_foreign else agreement.FLOAT32_NOISE
        self._edge = cache(to_edge_program)
        self.errors: dict[str, float] = {}

    def run(self) -> None:
        if self._model is None and self._module is None:
            return
        if not self._check(self._example.repeated()) and self._module:
            message = "PyTorch fails or loops too long on the example, so it cannot check the file."
            warnings.warn(message, ExportWarning, stacklevel=2)
        for sizes in calls.edge_sizes(self._example, self._traces, self._lowered):
            for resized in self._example.attempts_at(sizes):
                example = resized.varied(seed=0)
                if self._check([example, example.varied(1)] if self._has_state else [example]):
                    break

    def _reference(self, trace: ExportedProgram) -> AbstractContextManager[Run]:
        return self._module.running() if self._module else nullcontext(GraphRun(trace))

    def _check(self, sequence: list[Example]) -> bool:
        """Calls of one size, from fresh state. False if PyTorch does not take the first."""
        sizes = calls.sizes_of(sequence[0], self._coverage)
        number = calls.trace_for(self._lowered, sizes) or 0
        trace, expected = self._traces[number], list[list[Any]]()
        with torch.random.fork_rng(devices=[]):
            # Made-up values may fail the model's own checks, and a cache may fill.
            with self._reference(trace) as run, suppress(Exception):
                expected.extend(map(run, sequence))
            sequence = sequence[: len(expected)]
            if self._module and (self._quantized or self._model is None):
                self._compare(GraphRun(trace), number, sequence, expected, "The traced model")
            if self._model is not None:
                self._model.reset()
                self._compare(
                    file_run(self._model.methods[self._name], trace), number, sequence, expected
                )
        return bool(expected)

    def _compare(
        self,
        run: Run,
        number: int,
        sequence: list[Example],
        expected: list[list[Any]],
        subject: str = "The exported program",
    ) -> None:
        is_file = not isinstance(run, GraphRun)
        for count, (example, wanted) in enumerate(zip(sequence, expected, strict=True), 1):
            history = sequence[:count]
            occasion = wording.occasion(self._name, self._input_names, history)
            try:
                actual = run(example)
            except Exception as error:
                return self._failed(error, f"{subject} fails{occasion}", history, number)
            if len(actual) != len(wanted):
                raise ExportError(
                    f"{subject} gives another number of results than PyTorch{occasion}. {_WAY_OUT}"
                )
            if is_file and self._quantized:
                wrong = self._badly_quantized(number, history, actual, wanted)
            else:
                wrong = self._departing(number, history, actual, wanted)
            if wrong:
                label = self._label(wrong[0], len(wanted))
                lowered = self._lowered[number] if is_file else None
                layer = layers.first_departing(
                    self._module, self._traces[number], lowered, history, bool(self._quantized)
                )
                raise ExportError(
                    f"{subject} differs from PyTorch{occasion}: {label} "
                    f"{wording.difference(actual[wrong[0]], wanted[wrong[0]])}. "
                    f"The first layer that departs is {layer}. {_WAY_OUT}"
                )
        return None

    def _failed(self, error: Exception, heading: str, history: list[Example], number: int) -> None:
        if not isinstance(error, Error | RuntimeError | IndexError):
            raise error
        trace, example = self._traces[number], history[-1]
        if example is not self._example and self._module and fails(trace, history):
            return  # Eager code may pass over an input that makes no sense, such as a mask of ones.
        message = f"{heading}, though PyTorch does not: {error}"
        # Chance or rounding may have tripped a check of the model's own.
        is_excused = self._quantized or agreement.unspecified_results(self._edge(trace))
        is_empty = not all(x.numel() for x in example.leaves if torch.is_tensor(x))
        if not (is_excused or is_empty):
            raise ExportError(f"{message}. {_WAY_OUT}") from error
        warnings.warn(message, ExportWarning, stacklevel=2)

    def _departing(
        self, number: int, history: list[Example], actual: list[Any], wanted: list[Any]
    ) -> list[int]:
        if not (departing := agreement.departures(actual, wanted)):
            return []
        return agreement.unexplained(
            self._edge(self._traces[number]), history, departing, self._noise
        )

    def _badly_quantized(
        self, number: int, history: list[Example], actual: list[Any], wanted: list[Any]
    ) -> list[int]:
        assert self._quantized
        count, trace = len(wanted) - len(history[-1].leaves), self._traces[number]
        errors = quantized.relative_errors(actual[:count], wanted[:count])
        if randomness.random_nodes(trace):
            unspecified = agreement.unspecified_results(self._edge(trace))
            errors = {n: error for n, error in errors.items() if n not in unspecified}
        for position, error in errors.items():
            label = self._label(position, len(wanted))
            self.errors[label] = max(self.errors.get(label, 0), error)
        program = self._quantized[number]
        return quantized.not_due_to_quantizing(program, history, actual, wanted, errors)

    def _label(self, position: int, total: int) -> str:
        names = self._input_names
        count = total - len(names)
        if position >= count:
            return f"the input {names[position - count]}, after the call,"
        paths = graphs.leaf_paths(self._traces[0].call_spec.out_spec)
        return f"result{paths[position]}" if count > 1 else "the result"
