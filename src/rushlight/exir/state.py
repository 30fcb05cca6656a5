"""State whose first contents do not matter, such as a key-value cache."""

from collections.abc import Sequence

import numpy as np
import torch

_MARK = "_rushlight_blank"


def blank_state(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Zeros for a buffer that is written before it is read. A file holds none of its bytes."""
    # NumPy's zeros take no memory until they are written.
    memory = np.zeros([*shape[:-1], shape[-1] * dtype.itemsize], np.uint8)
    tensor = torch.from_numpy(memory).view(dtype)
    setattr(tensor.untyped_storage(), _MARK, True)
    return tensor


def is_blank(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _MARK)
