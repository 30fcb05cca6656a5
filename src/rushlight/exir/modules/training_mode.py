"""Layers that are random only while training, though no operator says so, such as DropPath."""

import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from rushlight.errors import Error, ExportError
from rushlight.exir import graphs, randomness
from rushlight.exir.equivalence import listing_as_traced


def traced_unless_training(
    module: torch.nn.Module, traced: Callable[..., ExportedProgram], explains_failure: bool
) -> ExportedProgram:
    """`traced` takes a context to trace in. The trace is compared with one in evaluation mode."""
    is_training, draws = any(each.training for each in module.modules()), list[bool]()
    try:
        program = traced(_noting_draws(module, draws))
    except ExportError as error:
        if is_training and explains_failure and _evaluating(module, traced, []):
            raise ExportError(
                f"{error} The model is in training mode: call model.eval()."
            ) from error
        raise
    randomness.refuse_training_mode(randomness.training_nodes(program))
    nodes = randomness.random_nodes(program)
    if not is_training or not (nodes or any(draws)):
        return program
    if (evaluated := _evaluating(module, traced, draws)) is None:
        return program
    if draws == [True, False]:
        raise randomness.in_training_mode("it draws Python's or NumPy's random numbers")
    if listing_as_traced(program) != listing_as_traced(evaluated):
        lasting = {_identity(node) for node in randomness.random_nodes(evaluated)}
        randomness.refuse_training_mode([n for n in nodes if _identity(n) not in lasting] or nodes)
    return program


def _identity(node: torch.fx.Node) -> Any:
    return node.target, graphs.module_path(node)


def _evaluating(
    module: torch.nn.Module, traced: Callable[..., ExportedProgram], draws: list[bool]
) -> ExportedProgram | None:
    @contextmanager
    def evaluating() -> Iterator[None]:
        for each in module.modules():
            each.training = False  # A module's own `eval` may do more, such as merge weights.
        with _noting_draws(module, draws):
            yield

    with suppress(Error):
        return traced(evaluating())
    return None


@contextmanager
def _noting_draws(module: torch.nn.Module, draws: list[bool]) -> Iterator[None]:
    """Note whether a number is drawn from a generator that tracing does not see."""

    def states() -> Any:
        return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))

    before = states()
    with module.register_forward_hook(lambda *_: draws.append(states() != before)):
        yield
