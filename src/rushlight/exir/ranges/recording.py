"""What a trace asks about sizes, and who asks.

PyTorch keeps only the guards that it cannot settle itself, and it takes every dynamic axis to be 2
or more. So `if x.shape[0] > 1` leaves no mark on its trace.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from rushlight.exir import graphs, places
from rushlight.exir.ranges.symbolic_builtins import Shadow, shadows_for
from rushlight.exir.size_graphs import expression_of

_COMPARISONS = {
    "__eq__": sympy.Eq,
    "__ne__": sympy.Ne,
    "__lt__": sympy.Lt,
    "__le__": sympy.Le,
    "__gt__": sympy.Gt,
    "__ge__": sympy.Ge,
}
_CHOICES = {"__sym_max__": sympy.Ge, "__sym_min__": sympy.Le, "__abs__": sympy.Ge}
_OPERATORS = proxy_tensor.proxy_call.__code__, FakeTensorMode.dispatch.__code__
_MODULE_CALL = torch.nn.Module._call_impl.__code__
# These ask about sizes before any operator runs, and only to choose a layout.
_LAYOUT = torch.Tensor.contiguous, torch.Tensor.to, torch.Tensor.float, torch.Tensor.type_as


class Guard(NamedTuple):
    """A condition on sizes that held while tracing."""

    condition: Any
    line: str
    steers: bool
    """Python asked, so it may have chosen the operators. Otherwise an operator asked of itself."""


class Recording:
    def __init__(self) -> None:
        self.guards: dict[Any, Guard] = {}
        self.last: Any = None
        """The latest condition. If the trace fails, this is most likely why."""
        self.shadows: list[Shadow] = []
        """For the code that turned a size into a plain number."""
        self._is_captured = False

    @contextmanager
    def decomposing(self) -> Iterator[None]:
        """By now the model's Python has run, so every question is an operator's."""
        self._is_captured = True
        with self.listening():
            yield

    @contextmanager
    def listening(self, plain_bools: bool = False) -> Iterator[None]:
        evaluate, require = ShapeEnv.evaluate_expr, ShapeEnv.guard_or_defer_runtime_assert

        def evaluated(shapes: ShapeEnv, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
            result = evaluate(shapes, orig_expr, *args, **kwargs)
            if orig_expr.free_symbols and not shapes._suppress_guards_tls():
                if isinstance(orig_expr, sympy.Expr):
                    self._note_number(orig_expr, result)
                else:
                    self._note(orig_expr if result else sympy.Not(orig_expr))
            return result

        def required(shapes: ShapeEnv, orig_expr: Any, *args: Any, **kwargs: Any) -> Any:
            holds = require(shapes, orig_expr, *args, **kwargs)
            if orig_expr.free_symbols and not shapes._suppress_guards_tls():
                self._note(orig_expr if holds else sympy.Not(orig_expr))
            return holds

        with ExitStack() as stack:
            enter = stack.enter_context
            enter(mock.patch.object(ShapeEnv, "evaluate_expr", evaluated))
            enter(mock.patch.object(ShapeEnv, "guard_or_defer_runtime_assert", required))
            for name, relation in _COMPARISONS.items():
                compare = self._watching(getattr(torch.SymInt, name), relation, plain_bools)
                enter(mock.patch.object(torch.SymInt, name, compare))
            for name in _CHOICES:
                enter(mock.patch.object(torch.SymInt, name, self._watching_choice(name)))
            yield

    def _watching(
        self, compare: Callable[..., Any], relation: Any, plain_bools: bool
    ) -> Callable[..., Any]:
        """Sizes are positive to sympy, so `n > 0` is true before anything could guard on it."""

        def compared(left: torch.SymInt, right: Any) -> Any:
            result = compare(left, right)
            outcome = getattr(getattr(result, "node", None), "_expr", result)
            is_settled = any(outcome is each for each in (True, False, sympy.true, sympy.false))
            if is_settled and isinstance(right, int | float | torch.SymInt):
                sides = expression_of(left), expression_of(right)
                if sides[0] != sides[1] and any(side.free_symbols for side in sides):
                    condition = relation(*sides, evaluate=False)
                    self._note(condition if outcome else condition.negated)
            is_decided = (
                plain_bools and getattr(getattr(result, "node", None), "hint", None) is not None
            )
            return bool(result) if is_decided and _models_frames() else result

        return compared

    def _watching_choice(self, name: str) -> Callable[..., Any]:
        """Likewise, `max(n, 1)` is `n` to sympy, with no question asked."""
        choose, function = getattr(torch.SymInt, name), _CHOICES[name]

        def chosen(*operands: Any) -> Any:
            result = choose(*operands)
            if all(isinstance(each, int | torch.SymInt) for each in (*operands, result)):
                given, taken = list(map(expression_of, operands)), expression_of(result)
                rivals = given if len(given) == 2 else [given[0], -given[0]]
                if taken in rivals and not self._is_captured and _models_frames():
                    for rival in filter(lambda each: each != taken, rivals):
                        self._note(function(taken, rival, evaluate=False))
            return result

        return chosen

    def _note_number(self, formula: sympy.Expr, value: Any) -> None:
        self._note(sympy.Eq(formula, value, evaluate=False))
        frames = [] if self._is_captured else _models_frames() or []
        own = next((each for each in frames if places.is_the_models(each.f_code.co_filename)), None)
        if own:
            self.shadows += [each for each in shadows_for(own) if each not in self.shadows]

    def _note(self, condition: Any) -> None:
        self.last = condition
        known = self.guards.get(condition)
        if known and known.steers:
            return
        if not self._is_captured and (frames := _models_frames()):
            self.guards[condition] = Guard(condition, places.line_of_frames(frames), steers=True)
        elif not known:
            self.guards[condition] = Guard(condition, "", steers=False)


def _models_frames() -> list[FrameType] | None:
    """The stack out to the innermost module's call, unless an operator is running."""
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(2)
    while frame and frame.f_code is not _MODULE_CALL:
        code = frame.f_code
        if code in _OPERATORS:
            return None
        if code.co_name == "__torch_function__" and frame.f_locals.get("func") in _LAYOUT:
            return None
        frames.append(frame)
        frame = frame.f_back
    return frames if frame else None


def guards_of(program: ExportedProgram) -> list[Guard]:
    """For a program that the user traced. Who asked is lost, so any of them may have steered it."""
    mode = graphs.fake_mode_of(program.graph)
    if mode.shape_env is None:
        return []
    if program._guards_code and not mode.shape_env.guards:
        # A .pt2 keeps its guards only as code. Running that on symbolic inputs restores them.
        with mode:
            check = getattr(program.module(), "_guards_fn", lambda *inputs: None)
            check(*[node.meta["val"] for node in graphs.user_inputs(program)])
    return [Guard(each.expr, _line(each.sloc), steers=True) for each in mode.shape_env.guards]


def _line(location: Any) -> str:
    frame = location.framework_loc
    return places.innermost([(frame.filename, frame.lineno)]) if hasattr(frame, "lineno") else ""
