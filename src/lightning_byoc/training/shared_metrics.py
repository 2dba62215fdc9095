"""The torchmetrics objects of a shared loop: whether the ranks' states add up to one device's, and their sum.

They do if each sample adds its own part. A metric that counts batches would count each rank's part as one.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import MeanMetric, Metric

from lightning_byoc.compat.metrics import can_merge, merge_metric, updates_of
from lightning_byoc.runtime.distributed import Written
from lightning_byoc.training.metrics import MetricAggregator


class SharedMetrics:
    """One of these serves one call of a Trainer."""

    def __init__(self, aggregator: MetricAggregator) -> None:
        self._aggregator, self._ranks = aggregator, aggregator.ranks
        self._ranks.peers.on_metric_update = self._on_update
        # The ids of the metrics that a training step has given one number for its whole batch.
        self._given_totals: set[int] = set()
        # The states that have been seen to differ from their metric's number of updates.
        self._not_counters: set[tuple[str, str]] = set()

    def _on_update(self, metric: Metric, given: list[Any]) -> dict[str, Any]:
        aggregator = self._aggregator
        has_batch = self._ranks.peers.is_in_step or not aggregator.is_between_steps
        if not has_batch or self._ranks.written is Written.FOR_DDP:
            return {}
        if not all(isinstance(it, int | float) or getattr(it, "ndim", None) == 0 for it in given):
            return {}
        if type(metric).update is MeanMetric.update:
            # Like a logged value, it is taken for a mean over samples. The parts of a step weigh 1 together.
            weight = aggregator.loaders.weight
            return {"weight": weight.share} if len(given) == 1 and weight.samples else {}
        if aggregator.trainer.training:
            self._given_totals.add(id(metric))
        return {}

    def unmergeable(self, metrics: Mapping[str, Metric], has_repeats: bool, steps: int) -> Iterator[str]:
        """For a rank whose metrics were empty so many steps ago. With `has_repeats`, samples came twice."""
        # With one sample in each step, counting either comes to the same.
        has_batches = self._aggregator.trainer.training and self._aggregator.training.samples > steps
        for path, metric in metrics.items():
            if updates_of(metric) and (
                has_repeats
                or not can_merge(metric)
                or id(metric) in self._given_totals
                or (has_batches and self._counts_updates(path, metric))
            ):
                yield path

    def _counts_updates(self, path: str, metric: Metric) -> bool:
        if type(metric).update.__module__.startswith("torchmetrics."):
            return False
        updates = updates_of(metric)
        for name, state in metric.metric_state.items():
            if not (isinstance(state, Tensor) and state.numel() == 1 and state.item() == updates):
                self._not_counters.add((path, name))
        return updates > 1 and any((path, name) not in self._not_counters for name in metric.metric_state)

    def merge(self, metrics: Mapping[str, Metric]) -> None:
        """Every rank must call this."""
        own = {path: it.metric_state for path, it in metrics.items() if updates_of(it)}
        everyones = self._ranks.gather(move_data_to_device(own, "cpu"))
        for path, metric in metrics.items():
            if states := [it[path] for it in everyones if path in it]:
                merge_metric(metric, move_data_to_device(states, metric.device))
