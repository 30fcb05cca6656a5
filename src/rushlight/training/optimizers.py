"""Optimizers with the arguments and the arithmetic of `torch.optim`."""

import math
from abc import ABC, abstractmethod
from numbers import Real

import numpy as np

from rushlight.errors import InputError
from rushlight.formats.checks import list_of, require_type
from rushlight.training.module import TrainingModule


def _require_range(limit: float = math.inf, **settings: float) -> None:
    for name, value in settings.items():
        require_type(value, Real, name, "a number")
        if not 0 <= value < limit:
            below = f" and below {limit}" if limit < math.inf else ""
            raise InputError(f"{name} must be at least 0{below}, but is {value}")


class Optimizer(ABC):
    """`lr` may be changed between steps."""

    def __init__(self, module: TrainingModule, lr: float, weight_decay: float) -> None:
        wanted = "the TrainingModule itself (pass the module, rather than its parameters)"
        require_type(module, TrainingModule, "module", wanted)
        _require_range(lr=lr, weight_decay=weight_decay)
        self.lr, self.weight_decay = lr, weight_decay
        self._module = module
        self._steps = 0

    def step(self) -> None:
        """Update the parameters in place, from the gradients of the last `forward_backward`."""
        _require_range(lr=self.lr)
        gradients = self._module.named_gradients()
        self._steps += 1
        for name, parameter in self._module.named_parameters().items():
            self._update(name, parameter, gradients[name].astype(_working(parameter), copy=False))

    def _zeros(self) -> dict[str, np.ndarray]:
        parameters = self._module.named_parameters()
        return {name: np.zeros(each.shape, _working(each)) for name, each in parameters.items()}

    @abstractmethod
    def _update(self, name: str, parameter: np.ndarray, gradient: np.ndarray) -> None: ...


def _working(parameter: np.ndarray) -> np.dtype:
    """The running averages of 16-bit weights would underflow in their own type."""
    return np.dtype(np.float32) if parameter.itemsize < 4 else parameter.dtype


class SGD(Optimizer):
    def __init__(
        self,
        module: TrainingModule,
        lr: float = 1e-3,
        momentum: float = 0,
        *,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(module, lr, weight_decay)
        _require_range(momentum=momentum)
        if nesterov and not momentum:
            raise InputError("nesterov needs a momentum above 0")
        self._momentum, self._nesterov = momentum, nesterov
        self._velocities = self._zeros() if momentum else {}

    def _update(self, name: str, parameter: np.ndarray, gradient: np.ndarray) -> None:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        if self._momentum:
            velocity = self._velocities[name]
            velocity *= self._momentum
            velocity += gradient
            gradient = gradient + self._momentum * velocity if self._nesterov else velocity
        parameter -= self.lr * gradient


class AdamW(Optimizer):
    def __init__(
        self,
        module: TrainingModule,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(module, lr, weight_decay)
        _require_range(eps=eps)
        if len(list_of(betas, Real, "betas", "a number")) != 2:
            raise InputError(f"betas must be two numbers, but is {betas}")
        _require_range(1, beta1=betas[0], beta2=betas[1])
        self._betas, self._eps = betas, eps
        self._means, self._squares = self._zeros(), self._zeros()

    def _update(self, name: str, parameter: np.ndarray, gradient: np.ndarray) -> None:
        (beta1, beta2), mean, square = self._betas, self._means[name], self._squares[name]
        mean += (1 - beta1) * (gradient - mean)
        square += (1 - beta2) * (gradient * gradient - square)
        spread = np.sqrt(square) / math.sqrt(1 - beta2**self._steps) + self._eps
        parameter *= 1 - self.lr * self.weight_decay
        parameter -= self.lr / (1 - beta1**self._steps) * mean / spread
