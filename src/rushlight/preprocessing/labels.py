"""From a classifier's logits to named classes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from rushlight.errors import FormatError


class Prediction(NamedTuple):
    label: str
    probability: float


@dataclass(frozen=True)
class Labels:
    names: list[str]
    multi_label: bool = False  # Whether several classes may hold at once.

    @classmethod
    def from_properties(cls, properties: Mapping[str, Any]) -> Self | None:
        """The labels that a file carries, if any, checked since anyone may have written them."""
        if "labels" not in properties:
            return None
        names, multi_label = properties["labels"], properties.get("multi_label", False)
        if not (names and type(names) is list and all(type(name) is str for name in names)):
            raise FormatError("the model's property 'labels' must be a list of strings")
        if type(multi_label) is not bool:
            raise FormatError("the model's property 'multi_label' must be true or false")
        return cls(names, multi_label)

    def properties(self) -> dict[str, Any]:
        return {"labels": self.names, "multi_label": self.multi_label}

    def describes(self, logits: np.ndarray) -> bool:
        """Whether this is one example's score for each label."""
        return logits.shape in ((len(self.names),), (1, len(self.names)))

    def best(self, logits: np.ndarray, count: int) -> list[Prediction]:
        scores = logits.astype(np.float64).ravel()
        with np.errstate(invalid="ignore"):
            total = np.logaddexp(0, scores) if self.multi_label else np.logaddexp.reduce(scores)
            probabilities = np.exp(scores - total)
        order = np.argsort(-scores, kind="stable")[:count]
        return [Prediction(self.names[i], float(probabilities[i])) for i in order]
