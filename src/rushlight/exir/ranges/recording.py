"""What a trace asks about sizes, and who asks.

PyTorch keeps only the guards that it cannot settle itself, and it takes every dynamic axis to be 2
or more. So `if x.shape[0] > 1` leaves no mark on its trace.
"""

import sys
from contextlib import AbstractContextManager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import sympy
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.fx.experimental import proxy_tensor

from rushlight.exir import graphs, patches, places
from rushlight.exir.patches.symbolic_builtins import Shadow, shadows_for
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

    def decomposing(self) -> AbstractContextManager[None]:
        """By now the model's Python has run, so every question is an operator's."""
        self._is_captured = True
        return self.listening()

    def listening(self, plain_bools: bool = False) -> AbstractContextManager[None]:
        return patches.applied(
            guards=self._evaluated,
            requirements=self._evaluated,
            comparisons={name: partial(self._compared, name, plain_bools) for name in _COMPARISONS},
            choices={name: partial(self._chosen, name) for name in _CHOICES},
        )

    def _evaluated(self, evaluate: Any, shapes: Any, orig_expr: Any, *args: Any, **kw: Any) -> Any:
        result = evaluate(shapes, orig_expr, *args, **kw)
        if orig_expr.free_symbols and not shapes._suppress_guards_tls():
            if isinstance(orig_expr, sympy.Expr):
                self._note_number(orig_expr, result)
            else:
                self._note(orig_expr if result else sympy.Not(orig_expr))
        return result

    def _compared(self, name: str, plain_bools: bool, compare: Any, left: Any, right: Any) -> Any:
        """Sizes are positive to sympy, so `n > 0` is true before anything could guard on it."""
        result = compare(left, right)
        outcome = getattr(getattr(result, "node", None), "_expr", result)
        is_settled = any(outcome is each for each in (True, False, sympy.true, sympy.false))
        if is_settled and isinstance(right, int | float | torch.SymInt):
            sides = expression_of(left), expression_of(right)
            if sides[0] != sides[1] and any(side.free_symbols for side in sides):
                condition = _COMPARISONS[name](*sides, evaluate=False)
                self._note(condition if outcome else condition.negated)
        is_decided = (
            plain_bools and getattr(getattr(result, "node", None), "hint", None) is not None
        )
        return bool(result) if is_decided and _models_frames() else result

    def _chosen(self, name: str, choose: Any, *operands: Any) -> Any:
        """Likewise, `max(n, 1)` is `n` to sympy, with no question asked."""
        result = choose(*operands)
        if all(isinstance(each, int | torch.SymInt) for each in (*operands, result)):
            given, taken = list(map(expression_of, operands)), expression_of(result)
            rivals = given if len(given) == 2 else [given[0], -given[0]]
            if taken in rivals and not self._is_captured and _models_frames():
                for rival in filter(lambda each: each != taken, rivals):
                    self._note(_CHOICES[name](taken, rival, evaluate=False))
        return result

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
