"""Where `self.log` puts its values, and the state of torchmetrics objects."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from itertools import zip_longest
from typing import Any, Protocol, cast

import torch
from lightning import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

from lightning_byoc.compat.loop_state import evaluation_loops
from lightning_byoc.compat.patching import extend, patch_method

# What a torchmetrics object keeps for itself, besides its states.
METRICS_OWN = frozenset(("_update_count", "_computed", "_forward_cache", "_cache", "_defaults", "_device"))
_LOG_OPTIONS = [
    "prog_bar",
    "logger",
    "on_step",
    "on_epoch",
    "enable_graph",
    "add_dataloader_idx",
    "metric_attribute",
]
_TOTALS = ("value", "cumulated_batch_size", "_forward_cache", "has_reset", "_update_count")


class LogSink(Protocol):
    # Whether Lightning's own collection has every value too, and so answers for them.
    is_stock: bool

    def log(self, name: str, value: Any, **options: Any) -> None: ...

    def view(self, on_step: bool) -> Any: ...

    def clear(self) -> None: ...


class _Results(_ResultCollection):
    """Where `self.log` puts its values, and where loggers, callbacks and the progress bar read them.

    Lightning's own collection hangs when a rank has no batch, and knows only this rank's samples.
    """

    sink: LogSink

    @property
    def is_stock(self) -> bool:
        return self.sink.is_stock

    def __bool__(self) -> bool:
        return not self.is_stock or len(self) > 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, add_dataloader_idx: bool = True, **options: Any) -> None:
        if self.is_stock:
            options["sync_dist_group"] = None
            super().log(fx, name, value, add_dataloader_idx=add_dataloader_idx, **options)
        if add_dataloader_idx and self.dataloader_idx is not None:
            name += self.DATALOADER_SUFFIX.format(self.dataloader_idx)
        self.sink.log(name, value, **options)

    def metrics(self, on_step: bool) -> Any:
        return super().metrics(on_step) if self.is_stock else self.sink.view(on_step)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        super().reset(metrics, fx)
        if fx is None:
            self.sink.clear()


def redirect_logging(trainer: Trainer, training: LogSink, evaluation: LogSink) -> None:
    extend(trainer.fit_loop.epoch_loop._results, _Results, sink=training)
    for loop in evaluation_loops(trainer):
        extend(loop._results, _Results, sink=evaluation)


def calling_before_loggers(trainer: Trainer, hook: Callable[[bool], None]) -> AbstractContextManager[None]:
    """It runs after each training step's last hook, and is told if the loggers are due."""
    connector = trainer._logger_connector
    update_loggers = connector.update_train_step_metrics

    def update() -> None:
        hook(connector.should_update_logs)
        update_loggers()

    return patch_method(connector, "update_train_step_metrics", update)


def stock_totals(trainer: Trainer) -> list[dict[str, Any]]:
    """What Lightning's collection holds of this epoch's training, which its checkpoints leave out."""
    return [
        {
            "hook": it.meta.fx,
            "name": it.meta.name,
            "options": {name: getattr(it.meta, name) for name in _LOG_OPTIONS}
            | {"reduce_fx": it.meta.reduce_fx.__name__, "sync_dist": it.meta.sync.should}
            | {"rank_zero_only": it.meta.sync.rank_zero_only},
            "totals": {name: vars(it)[name] for name in _TOTALS[not it.is_tensor :] if name in vars(it)},
        }
        for it in trainer.fit_loop.epoch_loop._results.values()
    ]


def restore_stock_totals(trainer: Trainer, saved: list[dict[str, Any]], metrics: dict[str, Metric]) -> None:
    results = trainer.fit_loop.epoch_loop._results
    for entry in move_data_to_device(saved, trainer.strategy.root_device):
        hook, name, options = entry["hook"], entry["name"], entry["options"]
        value = entry["totals"].get("value", metrics.get(options["metric_attribute"]))
        if value is None:
            continue
        if f"{hook}.{name}" not in results:
            options = options | {"sync_dist_fn": trainer.strategy.reduce, "batch_size": 1}
            _ResultCollection.log(results, hook, name, value, **options)
        vars(results[f"{hook}.{name}"]).update(entry["totals"], _computed=None)
        if not entry["totals"]["has_reset"]:
            # Lightning empties a hook's totals in what it takes for the epoch's first batch.
            trainer._logger_connector._first_loop_iter = False


def observe_updates(listener: Callable[[Metric, list[Any]], dict[str, Any]]) -> None:
    """It hears each update of every metric that is made from now on, and returns keywords to add."""
    stock = Metric._wrap_update

    def wrap_update(metric: Metric, update: Callable[..., None]) -> Any:
        @wraps(update)
        def observed(*arguments: Any, **keywords: Any) -> None:
            given = [*arguments, *keywords.values()]
            update(
                *arguments, **keywords, **({} if torch.compiler.is_compiling() else listener(metric, given))
            )

        return stock(metric, observed)

    type.__setattr__(Metric, "_wrap_update", wrap_update)


def batch_value(metric: Metric) -> Any:
    """What the metric's last `forward` returned, which is the value that Lightning logs for a step."""
    return metric._forward_cache


def restore_metric(metric: Metric, states: list[dict[str, Any]]) -> None:
    """The public `merge_state` refuses any metric that does not declare `full_state_update`."""
    metric.reset()
    for name, value in (states[0] if states else {}).items():
        setattr(metric, name, value)
    for state in states[1:]:
        metric._update_count += 1
        metric._reduce_states(state)
    is_used = any(
        len(it) if isinstance(it, list) else not it.cpu().equal(torch.as_tensor(metric._defaults[name]).cpu())
        for name, it in metric.metric_state.items()
    )
    metric._update_count = max(metric._update_count, 1) * is_used


@contextmanager
def holding_state(metric: Metric, state: dict[str, Any] | None) -> Iterator[None]:
    """Within this, the metric computes from an earlier state, if one is given."""
    usual = {} if state is None else metric.metric_state | {"_computed": None}
    vars(metric).update(usual | (state or {}))
    try:
        yield
    finally:
        vars(metric).update(usual)


def updates_of(metric: Metric) -> int:
    return metric._update_count


def take_back_updates(metric: Metric, state: dict[str, Any], updates: int) -> None:
    vars(metric).update(state, _update_count=updates)


def empty_metric(metric: Metric) -> None:
    """A subclass's `reset` may keep some of its states."""
    Metric.reset(metric)


def can_merge(metric: Metric) -> bool:
    """A running mean or variance, or a state with a reduction of its own, is not a sum of the ranks'."""
    return all(
        isinstance(metric._defaults[name], list) or reduce in (dim_zero_sum, dim_zero_min, dim_zero_max)
        for name, reduce in metric._reductions.items()
    )


def merge_metric(metric: Metric, states: list[dict[str, Any]]) -> None:
    """Give it the state of one device that ran every rank's steps."""
    for name, first in states[0].items():
        parts, reduce = [state[name] for state in states], cast(Any, metric._reductions[name])
        if isinstance(first, list):
            first = [entry for step in zip_longest(*parts) for entry in step if entry is not None]
        elif len(parts) > 1:
            first = reduce(torch.stack(torch.broadcast_tensors(*parts)))
        setattr(metric, name, first)
    metric._update_count, metric._computed = max(1, metric._update_count), None


def exchanging_complete_state(
    metric: Metric, gather: Callable[[Any], list[Any]]
) -> AbstractContextManager[None]:
    """torchmetrics sends a list one element at a time, which hangs if the ranks' lists differ in length."""

    def exchange(*_: Any, **__: Any) -> None:
        states = move_data_to_device(gather(move_data_to_device(metric.metric_state, "cpu")), metric.device)
        for name, reduce in metric._reductions.items():
            parts = [state[name] for state in states]
            is_list = isinstance(parts[0], list)
            joined: Any = [it for part in parts for it in part] if is_list else torch.stack(parts)
            setattr(metric, name, reduce(joined) if callable(reduce) and len(joined) else joined)

    return patch_method(metric, "_sync_dist", exchange)
