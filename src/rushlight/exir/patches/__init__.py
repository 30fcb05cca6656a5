"""Every change that the exporter makes to PyTorch, and when it holds.

Each entry gives a context. `tests/exir/patch_cases.py` shows what goes wrong without it.
"""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import SymFloat, SymInt, nn
from torch._export import non_strict_utils
from torch._export import utils as export_utils
from torch._export.verifier import Verifier
from torch._library.fake_impl import FakeImplCtx
from torch.export import _trace, _unlift, exported_program
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.modules import transformer
from torch.nn.utils import rnn

from rushlight.exir.decompositions.pooling import max_pool1d
from rushlight.exir.decompositions.short_time import istft
from rushlight.exir.decompositions.suppression import batched_nms
from rushlight.exir.patches import layers, packing, recurrent, sizes, symbolic_builtins
from rushlight.exir.patches.generators import own_generators
from rushlight.exir.patches.rebinding import tracing_assignments
from rushlight.exir.patches.redirection import (
    Context,
    assigned,
    redirected,
    replaced,
    together,
    traced_as,
    tracing_only_this_thread,
    wrapped,
)
from rushlight.turns import TURN

type Patch = Callable[..., Context]

aten = torch.ops.aten
functional: Any = nn.functional


def _vision(path: str, patch: Patch) -> Patch:
    """The patch takes a module of torchvision's, and holds only if the model has imported that."""
    return lambda: patch(m) if (m := sys.modules.get(f"torchvision.{path}")) else nullcontext()


def _ignored(*args: Any, **kwargs: Any) -> None:
    pass


LAYERS_AND_SIZES: dict[str, Patch] = {
    "masked_select": sizes.broadcasting_masked_select,
    "true_minima": lambda: wrapped(ShapeEnv, _refine_ranges=sizes.from_true_minima),
    "functions_of_sizes": lambda: wrapped(Verifier, allowed_op_types=sizes.allowing_functions),
    "size_memo": lambda: wrapped(
        SymNode, **{name: partial(sizes.remembered, {}) for name in sizes.ARITHMETIC}
    ),
    "shortcuts": lambda: wrapped(SymNode, guard_bool=sizes.without_shortcuts),
    "scans": recurrent.traced_as_scans,
    "pack_padded": lambda: redirected(rnn.pack_padded_sequence, packing.pack_padded_sequence),
    "pad_packed": lambda: redirected(rnn.pad_packed_sequence, packing.pad_packed_sequence),
    "pack_sequence": lambda: redirected(rnn.pack_sequence, packing.pack_sequence),
    "packed_layers": lambda: together(
        replaced(kind, "forward", partial(packing.forward, kind.forward))
        for kind in (nn.RNN, nn.GRU, nn.LSTM)
    ),
    "causal_mask": lambda: redirected(transformer._detect_is_causal_mask, layers.said_to_be_causal),
    "batch_norm": lambda: redirected(functional._verify_batch_size, layers.check_batch),
    "instance_norm": lambda: redirected(functional._verify_spatial_size, layers.check_instance),
    # With its own rule, a result of a given `length` has a formula for its size.
    "istft": lambda: traced_as({aten.istft.default: istft}),
    "max_pool1d": lambda: traced_as({aten.max_pool1d.default: max_pool1d}),
    "any_length": lambda: wrapped(torch, **layers.ANY_LENGTH),
    "whole_max_pool": lambda: wrapped(torch, max_pool1d=partial(layers.or_whole, torch.amax)),
    "whole_avg_pool": lambda: wrapped(functional, avg_pool1d=partial(layers.or_whole, torch.mean)),
    "batched_nms": _vision("ops.boxes", lambda m: redirected(m.batched_nms, batched_nms)),
    # With this older rule, which `nms` uses, keeping 0 boxes or 1 would fail the call.
    "few_boxes": _vision(
        "ops.boxes",
        lambda _: assigned(FakeImplCtx, create_unbacked_symint=FakeImplCtx.new_dynamic_size),
    ),
    "count_of_regions": _vision("ops.poolers", lambda m: assigned(m, len=symbolic_builtins.length)),
    "box_coder": _vision(
        "models.detection._utils", lambda m: wrapped(m.BoxCoder, decode=layers.for_any_count)
    ),
}
"""For every trace but that of gradients."""

PATCHES: dict[str, Patch] = {
    **LAYERS_AND_SIZES,
    "other_threads": tracing_only_this_thread,
    # Before some errors, PyTorch prints the graph so far, and logs advice in its own symbols.
    "printed_graph": lambda: assigned(_trace, print=_ignored),
    "advice": lambda: assigned(
        non_strict_utils, _suggest_fixes_for_data_dependent_error_non_strict=_ignored
    ),
    # This pass drops a copy into a buffer even if it casts or broadcasts, changing answers.
    "copies": lambda: assigned(exported_program, _remove_unnecessary_copy_op_pass=lambda *a: a),
    # The file checks its inputs itself, and tracing PyTorch's checks is slow.
    "input_checks": lambda: assigned(_unlift, _ok_to_generate_guards_fn=lambda: False),
    # PyTorch lists all C++ operators again for each namespace, which is most of a small export.
    "operator_list": lambda: replaced(
        export_utils,
        "_materialize_cpp_cia_ops",
        cache(export_utils._materialize_cpp_cia_ops),
    ),
    # It logs a traceback whenever an operator refuses a fake tensor's shape.
    "refusal_log": lambda: assigned(
        logging.getLogger("torch._subclasses.fake_tensor"), disabled=True
    ),
    # Its fused transformer layers leave padded positions at zero, unlike its others.
    "fused_attention": lambda: replaced(torch.backends.mha, "get_fastpath_enabled", lambda: False),
    # Its solver has nothing to add, as `covering` tests the guards at the declared sizes.
    "solving_guards": lambda: assigned(_trace, produce_guards_and_solve_constraints=_ignored),
    "size_methods": lambda: together(
        assigned(kind, **symbolic_builtins.METHODS) for kind in (SymInt, SymFloat)
    ),
    # These take what their callers give: a module, shadows, or wrappers that take notes.
    "generators": own_generators,
    "data_assignments": tracing_assignments,
    "builtins": symbolic_builtins.shadowed,
    "check_messages": lambda wrap: wrapped(torch, _check_with=wrap),
    "declared_ranges": lambda wrap: wrapped(_trace, make_fake_inputs=wrap),
    "guards": lambda wrap: wrapped(ShapeEnv, evaluate_expr=wrap),
    "requirements": lambda wrap: wrapped(ShapeEnv, guard_or_defer_runtime_assert=wrap),
    "comparisons": lambda wrappers: wrapped(SymInt, **wrappers),
    "choices": lambda wrappers: wrapped(SymInt, **wrappers),
    "counters": lambda wrap: wrapped(SymNode, guard_bool=wrap),
}


@contextmanager
def applied(*names: str, **given: Any) -> Iterator[None]:
    """The named patches, under the export lock. A keyword names a patch and its argument."""
    arguments = dict.fromkeys(names, ()) | {name: (value,) for name, value in given.items()}
    with TURN, together(PATCHES[name](*each) for name, each in arguments.items()):
        yield
