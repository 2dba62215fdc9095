"""Where `self.log` puts its values, and the state of torchmetrics objects."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Protocol

import torch
from lightning import Trainer
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection
from lightning.pytorch.utilities import move_data_to_device
from torchmetrics import Metric

from lightning_byoc.compat.patching import patch_method


class LogSink(Protocol):
    def log(self, name: str, value: Any, **options: Any) -> None: ...

    def view(self, on_step: bool) -> Any: ...

    def clear(self) -> None: ...


class _Results(_ResultCollection):
    """Where `self.log` puts its values, and where loggers, callbacks and the progress bar read them.

    Lightning's own collection hangs when a rank has no batch, and forgets half an epoch on resume.
    """

    def __init__(self, training: bool, sink: LogSink) -> None:
        super().__init__(training)
        self._sink = sink

    def __bool__(self) -> bool:
        return True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def log(self, fx: str, name: str, value: Any, add_dataloader_idx: bool = True, **options: Any) -> None:
        if add_dataloader_idx and self.dataloader_idx is not None:
            name += self.DATALOADER_SUFFIX.format(self.dataloader_idx)
        self._sink.log(name, value, **options)

    def metrics(self, on_step: bool) -> Any:
        return self._sink.view(on_step)

    def reset(self, metrics: bool | None = None, fx: str | None = None) -> None:
        if fx is None:
            self._sink.clear()


def redirect_logging(
    trainer: Trainer, training: LogSink, evaluation: LogSink, before_loggers: Callable[[bool], None]
) -> None:
    """`before_loggers` runs after each training step's last hook, and is told if the loggers are due."""
    epoch_loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    epoch_loop._results = _Results(True, training)
    for loop in (epoch_loop.val_loop, trainer.validate_loop, trainer.test_loop):
        loop._results = _Results(False, evaluation)
    for loop in (trainer.validate_loop, trainer.test_loop):
        vars(loop)["on_run_end"] = partial(_results_by_loader, loop)
    update_loggers = connector.update_train_step_metrics

    def update() -> None:
        before_loggers(connector.should_update_logs)
        update_loggers()

    vars(connector)["update_train_step_metrics"] = update


def _results_by_loader(loop: Any) -> list[dict[str, Any]]:
    """The values are reduced after the last loader, so Lightning would list all of them under each."""
    verbose, loop.verbose = loop.verbose, False
    merged = {name: value for part in type(loop).on_run_end(loop) for name, value in part.items()}
    results = [
        {name: it for name, it in merged.items() if name.partition("/dataloader_idx_")[2] in ("", str(index))}
        for index in range(loop.num_dataloaders)
    ]
    if verbose and loop.trainer.is_global_zero:
        loop._print_results(results, loop._stage.value)
    return results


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
