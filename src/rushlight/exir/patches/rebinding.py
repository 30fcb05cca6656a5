"""`tensor.data = value`, which tracing would drop."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils import _pytree as pytree

from rushlight.errors import UnsupportedError
from rushlight.exir.patches.redirection import assigned, in_this_thread

_DATA: Any = torch._C.TensorBase.data


@contextmanager
def tracing_assignments(module: torch.nn.Module) -> Iterator[None]:
    """From an assignment on, the tensor stands for the value, while its old views do not.

    An input, a weight or a buffer outlives the call, so it is overwritten when the call ends.
    """
    outliving: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
        if (mode := get_proxy_mode()) is None:
            return _DATA.__set__(tensor, value)
        if tensor.dtype != value.dtype or not statically_known_true(
            sym_eq(tensor.shape, value.shape)
        ):
            raise UnsupportedError(
                "Assigning to a tensor's .data cannot change its shape or type in an exported "
                "model. Give the new tensor a name of its own."
            )
        slot = get_proxy_slot(tensor, mode.tracer, None)
        if slot is None or slot.proxy.node.op in ("placeholder", "get_attr"):
            outliving.setdefault(id(tensor), (tensor, tensor.detach()))
        new = value.detach().contiguous()
        mode.tracer.tensor_tracker[tensor] = get_proxy_slot(new, mode.tracer)
        return None

    def write_back(_: torch.nn.Module, inputs: Any, results: Any) -> Any:
        if not outliving:
            return None
        # A result, or another new value, may be a view of memory that is about to be overwritten.
        results = pytree.tree_map_only(torch.Tensor, torch.clone, results)
        values = [(memory, tensor.detach().clone()) for tensor, memory in outliving.values()]
        for memory, value in values:
            memory.copy_(value)
        return results

    def read(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach() if get_proxy_mode() else _DATA.__get__(tensor)

    with (
        # `get_proxy_mode` gives every thread the mode of the one that is tracing.
        in_this_thread(_DATA.__get__, read) as getter,
        in_this_thread(_DATA.__set__, assign) as setter,
        assigned(torch.Tensor, data=property(getter, setter)),
        module.register_forward_hook(write_back),
    ):
        yield
