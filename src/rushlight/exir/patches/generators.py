"""Python's and NumPy's random numbers, drawn from copies while a model is being exported.

Putting the shared generators back afterwards would make other threads draw their numbers again.
"""

import random
import sys
import sysconfig
from copy import deepcopy
from types import ModuleType

import numpy as np
import torch
from torch._dynamo.variables.user_defined import UserDefinedObjectVariable

from rushlight.exir.patches.redirection import Context, replaced, together

_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))

# torch.compile lists `random`'s functions when it first needs them, and must not list stand-ins.
UserDefinedObjectVariable._supported_random_functions()


def own_generators(module: torch.nn.Module) -> Context:
    """In this thread, the functions of `random` and `np.random` use copies of their generators."""
    python, numpy = random.Random(), np.random.RandomState(deepcopy(np.random.get_bit_generator()))
    python.setstate(random.getstate())
    stand_ins = {
        id(getattr(library, name)): getattr(copy, name)
        for library, copy in ((random, python), (np.random, numpy))
        for name in library.__all__
        if hasattr(copy, name)
    }
    # A layer's source, or another of the user's, may have imported the functions by name.
    sources = {sys.modules.get(type(layer).__module__) for layer in module.modules()}
    sources |= set(filter(_is_users, list(sys.modules.values())))
    return together(
        replaced(owner, name, stand_ins[id(value)])
        for owner in filter(None, {random, np.random, *sources})
        for name, value in vars(owner).copy().items()
        if id(value) in stand_ins
    )


def _is_users(source: object) -> bool:
    path = vars(source).get("__file__") if type(source) is ModuleType else None
    return isinstance(path, str) and not path.startswith(_LIBRARIES)
