"""Find each Trainer that a script builds, and surround each of its calls."""

import copy
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_byoc.checkpoints.fingerprint import Fingerprint
from lightning_byoc.checkpoints.latest import fit_subfolder
from lightning_byoc.checkpoints.manager import Stopped
from lightning_byoc.compat import trainer as compat
from lightning_byoc.compat.loops import steps_taken
from lightning_byoc.frontends.script import trainer_arguments
from lightning_byoc.frontends.script.checkpoint_files import CheckpointFiles
from lightning_byoc.frontends.script.export import ScriptExport
from lightning_byoc.frontends.script.guards import OWN_PROCESSES
from lightning_byoc.runtime.distributed import DistContext, outside_a_job
from lightning_byoc.runtime.extension import extensions_of
from lightning_byoc.runtime.seeds import derive_seed, seed_all
from lightning_byoc.sagemaker.archives import Version
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.sync import until_complete
from lightning_byoc.training.attach import attach
from lightning_byoc.training.metric_files import Row
from lightning_byoc.training.run import Run
from lightning_byoc.worker import Worker


class ScriptTrainers:
    def __init__(
        self,
        worker: Worker,
        ranks: DistContext,
        fingerprint: Fingerprint,
        make_export: Callable[[Run, CheckpointFiles], ScriptExport],
    ) -> None:
        self._worker, self._ranks = worker, ranks
        self._fingerprint, self._make_export = fingerprint, make_export
        # What ended a call of a Trainer. The job cannot go on, even if the script catches it.
        self.error: BaseException | None = None
        self.export: ScriptExport | None = None
        # Why the last fit has no export. The script may go on to another.
        self.refusal: JobError | None = None
        self.copied_checkpoints: dict[Path, Version] = {}
        self.count = self._fits = self._calls = self._steps = 0
        self._tables: list[list[Row]] = []
        self._is_running = self._knows_ranks = False
        self._seed = self._last_reseed = worker.settings.seed
        self._process = os.getpid()

    def install(self) -> None:
        stock = Trainer.__init__

        @wraps(stock)  # LightningCLI reads the signature
        def build(trainer: Trainer, **asked: Any) -> None:
            try:
                self._build(trainer, partial(stock, trainer), asked)
            except JobError as error:
                self.error = error
                raise

        type.__setattr__(Trainer, "__init__", build)

    def refuse(self, reason: str) -> NoReturn:
        self.error = JobError(reason)
        raise self.error

    def agree_on(self, call: str) -> bool:
        """Return whether the job is being stopped. A rank that makes another call would hang the rest."""
        calls, stops = zip(*self._ranks.gather((call, self._worker.heartbeat.stop_requested)), strict=True)
        for rank, other in enumerate(calls):
            if other != calls[0]:
                self.refuse(
                    f"rank 0 has reached {calls[0]}, but rank {rank} has reached {other}. Every rank must "
                    "make the same calls of its Trainer, so take them out of `if trainer.is_global_zero`."
                )
        return any(stops)

    def _build(self, trainer: Trainer, construct: Any, asked: dict[str, Any]) -> None:
        worker, several = self._worker, trainer_arguments.asks_for_several_devices(asked)
        if os.getpid() != self._process:
            self.refuse(OWN_PROCESSES.format("multiprocessing"))
        # A callback may run a Trainer of its own, and Lightning advises testing on one device after DDP.
        if self._is_running or (self._knows_ranks and self._fits and not several and "devices" in asked):
            construct(**trainer_arguments.on_this_device(asked, worker, self._ranks))
            compat.set_rank(self._ranks.rank)
            compat.wrap_run(trainer, partial(self._alone, trainer, self._is_running))
            return
        self._knows_ranks |= several
        self.count += 1
        ranks = copy.copy(self._ranks)  # each strategy divides the ranks in its own way
        arguments = trainer_arguments.on_the_cluster(asked, worker, ranks)
        construct(**arguments.values)
        replaced = ", ".join(arguments.replaced) or "no other arguments"
        ranks.print(f"The script's Trainer gets {replaced}.", is_trusted=True)
        run = attach(trainer, replace(worker, settings=arguments.settings), ranks, self._fingerprint)
        self._tables.append(run.reporter.rows)
        run.reporter.tables = self._tables
        if trainer.progress_bar_callback and not (worker.job.on_laptop and sys.stdout.isatty()):
            with suppress(NotImplementedError):  # in CloudWatch, a bar would bury the metric lines
                trainer.progress_bar_callback.disable()
        runs_file = worker.job.checkpoint_dir / f"tracker-runs-{self.count}.json"
        if runs_file.exists():
            for logger, earlier in zip(trainer.loggers, json.loads(runs_file.read_bytes()), strict=False):
                compat.continue_tracker_run(logger, earlier)
        files = CheckpointFiles(run, self.copied_checkpoints)
        compat.wrap_run(trainer, partial(self._call, run, files, runs_file, several))

    @contextmanager
    def _alone(self, trainer: Trainer, is_nested: bool, ckpt_path: Any) -> Iterator[Any]:
        if trainer.state.fn == TrainerFn.FITTING and not is_nested:
            self.refuse(
                "the script fits on one device after it has fitted on several. Use the same devices for both."
            )
        with outside_a_job():
            yield ckpt_path

    @contextmanager
    def _call(
        self, run: Run, files: CheckpointFiles, runs_file: Path, knows_ranks: bool, ckpt_path: Any
    ) -> Iterator[Any]:
        trainer = run.trainer
        tunes = compat.is_tuning(trainer)
        fits = trainer.state.fn == TrainerFn.FITTING and not tunes
        if self.error:
            raise self.error
        if self._is_running:
            self.refuse(
                "a callback calls a Trainer that was built outside it. Build that Trainer in the callback."
            )
        if self.agree_on(f"trainer.{TrainerFn(trainer.state.fn).value}") and (self.export or not fits):
            self.error = Stopped()
            raise self.error
        # Only the first host may have found the file.
        firsts_path, seed = self._ranks.broadcast((ckpt_path and str(ckpt_path), torch.initial_seed()), 0)
        self._seed = run.loaders.seed = self._seed if seed == self._last_reseed else seed
        if fits:
            self._begin_fit(run, runs_file)
        # A script that was written for one device expects all the predictions.
        compat.set_distributes_samplers(trainer, trainer.predicting and knows_ranks and run.loaders.may_split)
        self._is_running = True
        try:
            yield firsts_path
        except BaseException as error:
            self.error = None if tunes and not isinstance(error, JobError | Stopped) else error
            # A fit that has taken no step must not replace the last one's model.
            is_stopped = isinstance(error, Stopped) and (steps_taken(trainer) or self._fits == 1)
            # A hook may fail after all the training. The export needs every rank.
            is_trained = (
                run.has_ended_training and not isinstance(error, JobError | Stopped) and not run.refusal
            )
            if fits and (is_stopped or (is_trained and run.ranks.all_arrive(f"export/{self._calls}"))):
                self.export = self._make_export(run, files)
            raise
        finally:
            self._is_running, self._seed = False, run.loaders.seed
            # Within a call, each rank draws its own numbers. The script's next draws must agree again.
            self._calls += 1
            seed_all(derive_seed(self._seed, "after", self._calls))
            self._last_reseed = torch.initial_seed()
        if fits:
            self._steps += steps_taken(trainer)
            self.refusal = run.refusal
            self.export = None if run.refusal else self._make_export(run, files)
            files.share()
        self._worker.heartbeat.nothing_to_save()

    def _begin_fit(self, run: Run, runs_file: Path) -> None:
        trainer, self.export = run.trainer, None
        for extension in extensions_of(run.worker.job):
            extension.check_model(run.worker.settings, type(trainer.lightning_module))
        self._fits += 1
        run.checkpoints.subfolder, run.steps_before = fit_subfolder(self._fits), self._steps
        if not run.worker.settings.monitor:
            run.best.weights = None
        if self._ranks.rank == 0 and not runs_file.exists():
            for logger in trainer.loggers:
                getattr(logger, "experiment", None)  # this starts its run
            if any(runs := [compat.tracker_run(logger) for logger in trainer.loggers]):
                with until_complete(runs_file) as unfinished:
                    unfinished.write_text(json.dumps(runs))
