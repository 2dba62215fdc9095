"""Running totals of logged values, which stay on their device until all ranks add them up."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_STARTS = {"mean": 0.0, "sum": 0.0, "min": float("inf"), "max": float("-inf")}


@dataclass
class RunningMetric:
    reduction: str
    total: Any
    weight: Any = 0

    def add(self, value: Tensor, weight: Any) -> None:
        # A Python float is far cheaper than a tensor, but making one waits for a GPU.
        number = value.item() if value.is_cpu else value.double()
        self.merge(number * weight if self.reduction == "mean" else number, weight)

    def merge(self, total: Any, weight: float) -> None:
        if self.reduction in ("mean", "sum"):
            self.total = self.total + total
        else:
            choose = torch.minimum if self.reduction == "min" else torch.maximum
            self.total = choose(*(torch.as_tensor(it, dtype=torch.float64) for it in (self.total, total)))
        self.weight = self.weight + weight

    def value(self) -> float:
        if self.reduction != "mean":
            return float(self.total)
        return float(self.total / self.weight) if self.weight else math.nan


class RunningMetrics(dict[str, RunningMetric]):
    """By name, so ranks need not have logged the same things, or anything."""

    def named(self, name: str, reduction: str = "mean") -> RunningMetric:
        if name not in self:
            if reduction not in _STARTS:
                raise ValueError(f"self.log({name!r}) can reduce by {', '.join(_STARTS)}, not {reduction}.")
            self[name] = RunningMetric(reduction, _STARTS[reduction])
        return self[name]

    def state(self) -> dict[str, tuple[str, float, float]]:
        return {name: (it.reduction, float(it.total), float(it.weight)) for name, it in self.items()}

    def results(self) -> dict[str, float]:
        return {name: running.value() for name, running in self.items()}

    @classmethod
    def merged(cls, states: list[Mapping[str, Any]]) -> "RunningMetrics":
        combined = cls()
        for state in states:
            for name, (reduction, total, weight) in state.items():
                combined.named(name, reduction).merge(total, weight)
        return combined
