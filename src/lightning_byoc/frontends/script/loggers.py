"""A script's loggers write on the first rank alone, yet every rank and every restart must find their work."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import Logger

from lightning_byoc.checkpoints.serialization import is_saveable
from lightning_byoc.compat import trainer as compat
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.sync import until_complete


def continue_runs(trainer: Trainer, job: Job, number: int) -> None:
    """`number` counts the script's Trainers."""
    if (file := _runs_file(job, number)).exists():
        for logger, earlier in zip(trainer.loggers, json.loads(file.read_bytes()), strict=False):
            compat.continue_tracker_run(logger, earlier)


def note_runs(trainer: Trainer, job: Job, number: int) -> None:
    file = _runs_file(job, number)
    if not file.exists() and any(runs := [compat.tracker_run(logger) for logger in trainer.loggers]):
        with until_complete(file) as unfinished:
            unfinished.write_text(json.dumps(runs))


def agree_on_folders(trainer: Trainer, ranks: DistContext) -> None:
    if ranks.world > 1:
        versions = ranks.broadcast([compat.folder_version(logger) for logger in trainer.loggers], 0)
        for logger, version in zip(trainer.loggers, versions, strict=False):
            compat.set_folder_version(logger, version)


def copy_firsts_records(trainer: Trainer, ranks: DistContext) -> None:
    """A logger of the user's own may keep its history in memory, for the script to read."""
    own = [it for it in trainer.loggers if _lightning_base(it) is Logger]
    records = [{name: it for name, it in vars(logger).items() if is_saveable(it)} for logger in own]
    for logger, record in zip(own if ranks.rank else (), ranks.broadcast(records, 0), strict=False):
        for name, value in record.items():
            # In place, because the script may hold the same container.
            if isinstance(current := vars(logger).get(name), list):
                current[:] = value
            elif isinstance(current, dict):
                current.update(value)
            else:
                vars(logger)[name] = value


@contextmanager
def hiding_progress_bar(trainer: Trainer, job: Job, log: os.stat_result) -> Iterator[None]:
    """In CloudWatch, a bar would bury the metric lines. The script may have sent its output elsewhere."""
    bar: Any = trainer.progress_bar_callback
    is_in_log = os.path.samestat(os.fstat(1), log) and not (job.on_laptop and sys.stdout.isatty())
    with ExitStack() as later:
        if bar and is_in_log and getattr(bar, "is_enabled", True):
            with suppress(NotImplementedError):
                bar.disable()
                if hasattr(bar, "is_enabled"):
                    later.callback(bar.enable)
        yield


def _lightning_base(logger: Logger) -> type | None:
    return next((it for it in type(logger).__mro__ if it.__module__.startswith("lightning.")), None)


def _runs_file(job: Job, number: int) -> Path:
    return job.checkpoint_dir / f"tracker-runs-{number}.json"
