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
from rushlight.compiler.emit.language.memory import Variable
from rushlight.compiler.emit.language.values import Value
from rushlight.compiler.graph.index import upper
from rushlight.compiler.graph.method import (
    Assign,
    Effect,
    Guard,
    Jump,
    Label,
    Return,
    Store,
    buffer_of,
)
from rushlight.compiler.schedule.plan import Dispatch, Plan
from rushlight.compiler.support import RAISED, SURELY_FITS, Host

_TOO_LARGE = "the call needs at least ", " bytes, and this machine has ", " for it"


class HostedWriter(EntryWriter):
    def __init__(self, emitter: Emitter, plan: Plan, symbol: str) -> None:
        super().__init__(emitter, plan, symbol)
        method, self._host = plan.method, host_of(self._context)
        for word in (Host.DUE, Host.IS_LONG, Host.RAISED):
            self._host[word] = 0
        self._is_committed = False
        self._position = 0
        self._label_positions: dict[Label, int] = {}
        self._steps_since_poll = Variable(self._function.constant(0))

        self._demand = Demand(method, plan.arena.first, plan.arena.size)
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

    def _step(self, step: Dispatch | Effect) -> None:
        self._position += 1
        if not isinstance(step, Guard | Assign):  # These may give a better reason to refuse.
            self._check_memory()
        if isinstance(step, Label):
            self._label_positions[step] = self._position
        elif isinstance(step, Jump) and step.label in self._label_positions:
            self._poll_in_loop(self._position - self._label_positions[step.label])
        elif isinstance(step, Return) or self._stores_state(step):
            self._commit()
        super()._step(step)
        if isinstance(step, Effect) and self._tally:
            self._unchecked += self._demand.claims[step]

    def _stores_state(self, step: Dispatch | Effect) -> bool:
        """Whether it changes state for good. An update in place does not, as it can be undone."""
        if not isinstance(step, Dispatch) or not isinstance(step.source, Store):
            return False
        slots = {state.slot for state in self._method.states}
        return any(buffer_of(each).slot in slots for each in step.source.variables)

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

    def _run(self, step: Dispatch, tasks: Value, work: Value) -> None:
        effort = effort_of(step.launches[0])
        if self._is_committed or upper(effort) < WORTH_POLLING:
            super()._run(step, tasks, work)
        else:
            amounts = tasks, work, *self._evaluate(effort)
            self._stop_if(self._emitter.run_polling(self._function, step.launches, *amounts))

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
