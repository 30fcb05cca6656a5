"""Everyday layers whose own code branches on data, in forms that can be traced."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from torch._library.fake_impl import FakeImplCtx
from torch.fx.experimental.sym_node import SymNode
from torch.nn.modules import transformer

from rushlight.exir.decompositions.short_time import istft, stft
from rushlight.exir.decompositions.suppression import batched_nms
from rushlight.exir.packing import traceable_packing
from rushlight.exir.redirection import redirected, traced_as

aten = torch.ops.aten

_ISTFT = torch.istft


@contextmanager
def traceable_layers() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(traceable_packing())
        stack.enter_context(_without_shortcuts_for_no_rows())
        stack.enter_context(redirected(transformer._detect_is_causal_mask, _said_to_be_causal))
        stack.enter_context(redirected(torch.nn.functional._verify_batch_size, _check_batch_size))
        stack.enter_context(traced_as({aten.stft.default: stft, aten.istft.default: istft}))
        stack.enter_context(mock.patch.object(torch, "istft", _istft_to_any_length))
        # With this older rule, which `nms` uses, a count of 0 or 1 would fail the call.
        any_count = FakeImplCtx.new_dynamic_size
        stack.enter_context(mock.patch.object(FakeImplCtx, "create_unbacked_symint", any_count))
        if boxes := sys.modules.get("torchvision.ops.boxes"):
            stack.enter_context(redirected(boxes.batched_nms, batched_nms))
        yield


def _said_to_be_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch reads the mask only to choose a quicker kernel. Applying the mask is always right."""
    return is_causal is True


def _istft_to_any_length(*args: Any, **kwargs: Any) -> torch.Tensor:
    """The operator's `length` is a plain integer, which would fix a dynamic size."""
    varies = any(isinstance(each, torch.SymInt) for each in (*args, *kwargs.values()))
    return istft(*args, **kwargs) if varies else _ISTFT(*args, **kwargs)


def _check_batch_size(shape: Sequence[Any]) -> None:
    values = math.prod(shape[2:], start=shape[0])
    torch._check(values != 1, lambda: "a norm needs more than one value for its statistics")


@contextmanager
def _without_shortcuts_for_no_rows() -> Iterator[None]:
    """PyTorch's layers ask whether `x[mask]` is empty, to spare their kernels. Ours take empty
    tensors, so the general path serves every count. A model's own question is never answered."""
    guard_bool = SymNode.guard_bool

    def answer(node: SymNode, file: str, line: int) -> bool:
        if node.hint is None and _asked_by_a_layer(file):
            counts = node.expr.free_symbols & node.shape_env.size_like  # type: ignore[union-attr]
            some = {count: sympy.Dummy(integer=True, positive=True) for count in counts}
            if (verdict := node.expr.xreplace(some)) in (sympy.true, sympy.false):
                return bool(verdict)
        return guard_bool(node, file, line)

    with mock.patch.object(SymNode, "guard_bool", answer):
        yield


def _asked_by_a_layer(file: str) -> bool:
    """Only C++ gives its file. From Python, the question comes through a few frames of torch's."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name in ("guard_bool", "bool_", "__bool__"):
        frame = frame.f_back
    return bool(file) or frame.f_globals is vars(torch.nn.functional)
