"""Updates state where it lies, so that adding to a cache costs no more than the addition.

A call that fails must change nothing, so each update first saves what it will overwrite.
"""

from dataclasses import replace

from rushlight.compiler.graph.expression import Load
from rushlight.compiler.graph.index import size_of, upper
from rushlight.compiler.graph.method import (
    Formula,
    Given,
    Jump,
    Label,
    Method,
    Rescue,
    Return,
    Step,
    Store,
    Tensor,
    Update,
    axes_for,
    users_of,
)


def update_in_place(method: Method) -> None:
    if any(isinstance(step, Jump) for step in method.steps):
        return
    readers = users_of(method.steps)
    positions = {step: position for position, step in enumerate(method.steps)}
    changed: dict[Step, Tensor] = {}
    for store in (step for step in method.steps if isinstance(step, Store)):
        copied = []
        for value, state, corner in zip(store.tensors, store.variables, store.corners, strict=True):
            if updates := _updates(value, state, readers, positions):
                changed |= dict.fromkeys(updates, state)
            else:
                copied.append((value, state, corner))
        store.tensors, store.variables, store.corners = list(zip(*copied, strict=True)) or [()] * 3
    steps: list[Step] = []
    undoing: list[Step] = []
    for step in method.steps:
        if isinstance(step, Tensor) and step in changed:
            (saved, restored), label = _in_place(step, changed[step]), Label()
            steps += [saved, Rescue(label)]
            undoing[:0] = label, restored
        steps.append(step)
    if undoing:
        restored_states = tuple(each for each in undoing if isinstance(each, Tensor))
        method.steps = [*steps, *undoing, Return(restored_states)]
    method.tidy()


def _source(copy: Tensor) -> Tensor | None:
    """The tensor that this is a plain copy of."""
    body = copy.formula.body if copy.formula else None
    if not isinstance(body, Load) or body.tensor.shape != copy.shape:
        return None
    assert copy.formula is not None
    return body.tensor if body.indices == copy.formula.index == axes_for(copy.shape) else None


def _updates(
    value: Tensor, state: Tensor, readers: dict[Tensor, set[Step]], positions: dict[Step, int]
) -> list[Tensor]:
    """The updates that turn `state` into `value`, if none spoils what a later step reads."""
    updates, current = [], _source(value)
    while current is not None and isinstance(update := current.definition, Update):
        before = _source(update.base)
        written = size_of(update.formula.axes)
        if before is None or upper(written) > upper(state.count):
            return []
        others = (each for each in readers[before] if each is not update.base)
        if any(positions[each] >= positions[current] for each in others):
            return []
        updates.append(current)
        current = before
    return updates if current is state and state.definition == Given() else []


def _in_place(result: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """Move an update into the state. Return what it overwrites, and the update that undoes it."""
    update = result.definition
    assert isinstance(update, Update)
    axes, before = update.formula.axes, _source(update.base)
    assert before is not None
    result.definition, result.place = replace(update, base=before), state.place
    old = Formula(axes, axes, Load(state.dtype, before, *update.formula.index))
    shape = tuple(axis.extent for axis in axes)
    saved = Tensor(shape, state.dtype, old, private=True, row_major=True, origin=result.origin)
    restoring = replace(update.formula, body=Load(state.dtype, saved, *axes))
    return saved, replace(result, definition=Update(result, restoring, None))
