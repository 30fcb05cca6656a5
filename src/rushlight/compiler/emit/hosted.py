"""An entry for Python to run, which also polls for signals and checks its demand for memory."""

from rushlight.compiler.artifact import Entry, Problem
from rushlight.compiler.emit.demand import Claim, Demand, Tally
from rushlight.compiler.emit.entries import Emitter, EntryWriter
from rushlight.compiler.emit.interrupts import (
    STEPS_BETWEEN_POLLS,
    WORTH_POLLING,
    effort_of,
    host_of,
    is_interrupted,
)
from rushlight.compiler.ir.graph import Assign, Effect, Guard, Jump, Label, Method, Return, Store
from rushlight.compiler.ir.index import upper
from rushlight.compiler.kernels.choice import Chooser, Launch
from rushlight.compiler.language.memory import Variable
from rushlight.compiler.language.values import Value
from rushlight.compiler.support import RAISED, SURELY_FITS, Host

_TOO_LARGE = "the call needs at least ", " bytes, and this machine has ", " for it"


def _state_stores(method: Method, chooser: Chooser) -> list[Launch]:
    """What changes state for good. An update in place does not, since it can be undone."""
    slots = {state.slot for state in method.states}
    return [
        launch
        for step in method.steps
        if isinstance(step, Store)
        if any(each.place and each.place.buffer.slot in slots for each in step.variables)
        for launch in chooser.launches(step)
    ]


class HostedWriter(EntryWriter):
    def __init__(self, emitter: Emitter, method: Method, symbol: str) -> None:
        super().__init__(emitter, method, symbol)
        self._host = host_of(self._context)
        for word in (Host.DUE, Host.IS_LONG, Host.RAISED):
            self._host[word] = 0
        self._state_stores = _state_stores(method, emitter.chooser)
        self._is_committed = False
        self._position = 0
        self._label_positions: dict[Label, int] = {}
        self._steps_since_poll = Variable(self._function.constant(0))

        self._demand = Demand(method, self._arena.first, self._arena.size)
        self._unchecked: list[Claim] = []
        self._tally: Tally | None = None
        is_large = self._demand.varies and self._demand.most > SURELY_FITS
        # State is filled over many calls, so what is left for each one shrinks.
        if is_large or sum(state.size for state in method.states) > SURELY_FITS:
            self._tally = Tally(self._function, self._demand)
            with self._function.when(self._host[Host.MEMORY].ne(0)):
                self._tally.clear()
            self._unchecked += self._demand.claims[None]

    def write(self) -> Entry:
        return super().write()._replace(demand=self._demand.most, demand_varies=self._demand.varies)

    def _step(self, step: list[Launch] | Effect) -> None:
        self._position += 1
        if not isinstance(step, Guard | Assign):  # These may give a better reason to refuse.
            self._check_memory()
        if isinstance(step, Label):
            self._label_positions[step] = self._position
        elif isinstance(step, Jump) and step.label in self._label_positions:
            self._poll_in_loop(self._position - self._label_positions[step.label])
        elif isinstance(step, Return) or (isinstance(step, list) and step[0] in self._state_stores):
            self._commit()
        super()._step(step)
        if isinstance(step, Effect) and self._tally:
            self._unchecked += self._demand.claims[step]

    def _check_memory(self) -> None:
        if not self._tally or not self._unchecked:
            return
        allowed = self._host[Host.MEMORY]
        with self._function.when(allowed.ne(0)):
            sizes = self._evaluate(*(claim.size for claim in self._unchecked))
            for claim, size in zip(self._unchecked, sizes, strict=True):
                self._tally.add(claim.start, size)
            needed = self._tally.total()
            with self._function.when(needed > allowed):
                self._fail(Problem(f"method {self._method.name!r}", _TOO_LARGE), (needed, allowed))
        self._unchecked = []

    def _run(self, group: list[Launch], tasks: Value, work: Value) -> None:
        effort = effort_of(group[0])
        if self._is_committed or upper(effort) < WORTH_POLLING:
            super()._run(group, tasks, work)
        else:
            amounts = tasks, work, *self._evaluate(effort)
            self._stop_if(self._emitter.run_polling(self._function, group, *amounts))

    def _poll_in_loop(self, steps: int) -> None:
        counter = self._steps_since_poll
        counter.set(counter.get() + steps)
        with self._function.when(counter.get() >= STEPS_BETWEEN_POLLS):
            counter.set(0)
            self._stop_if(is_interrupted(self._context))

    def _commit(self) -> None:
        """The last chance to stop with nothing changed, which a long call always takes."""
        if not self._is_committed and self._method.states:
            with self._function.when(self._host[Host.IS_LONG].ne(0)):
                self._host[Host.DUE] = 1
                self._stop_if(is_interrupted(self._context))
        self._is_committed = True

    def _stop_if(self, interrupted: Value) -> None:
        with self._function.when(interrupted):
            self._stop(RAISED)
