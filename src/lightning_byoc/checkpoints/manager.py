"""When to save and when to stop. All ranks decide together, between two steps."""

import math
import time

from lightning.pytorch.callbacks import Timer

from lightning_byoc.checkpoints.latest import LoadedCheckpoint, find_latest
from lightning_byoc.checkpoints.training_state import TrainingState
from lightning_byoc.checkpoints.writer import CheckpointWriter
from lightning_byoc.compat.trainer import callbacks_of
from lightning_byoc.runtime.heartbeat import STOP_SECONDS, Heartbeat
from lightning_byoc.runtime.stopwatch import Part
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.settings import Settings

# With no cadence given: this often, or less often if saving would take over 2% of the time.
_DEFAULT_SECONDS, _SAVING_SHARE = 60, 0.02
# Agreeing takes a round trip, so quick steps share one.
_AGREEMENT_SECONDS, _AGREEMENT_STEPS = 0.25, 8
# A stop waits for a shorter validation. A longer one gets a checkpoint first, and can then be left.
_LONG_VALIDATION_SECONDS = 5
# How long a finished job waits for SageMaker to upload its last checkpoint, and what a stopped one keeps
# of its time for exiting.
_UPLOAD_SECONDS, _EXIT_SECONDS = 15, 5


class Stopped(BaseException):
    """Raised on every rank at the same step, once that step is saved."""


class CheckpointManager:
    def __init__(self, state: TrainingState, job: Job, settings: Settings, heartbeat: Heartbeat) -> None:
        self._trainer, self._ranks, self._strategy, self._state = (
            state.trainer,
            state.ranks,
            state.strategy,
            state,
        )
        self._job, self._settings, self._heartbeat = job, settings, heartbeat
        self._writer = CheckpointWriter(job.checkpoint_dir, 0, ())
        self.subfolder = ""
        self._step = self._saved_step = self._agreed_step = self._next_agreement = 0
        self._saved_at = self._agreed_at = self._validating_since = time.monotonic()
        self._saving_seconds, self._validation_seconds = 0.0, math.inf
        self._left_evaluation = False

    def open_folder(self) -> LoadedCheckpoint | None:
        """Return the checkpoint to resume from, if there is one."""
        latest, last, damaged = find_latest(
            self._job, self._settings.resume_from, self._ranks, self.subfolder
        )
        self._writer = CheckpointWriter(self._job.checkpoint_dir / self.subfolder, last, damaged)
        return latest

    # Saving

    def begin_training(self) -> None:
        self._step = self._saved_step = self._agreed_step = self._first_step = self._trainer.global_step
        self._first_epoch = self._trainer.current_epoch
        self._saved_at = self._agreed_at = self._stepped_at = time.monotonic()

    @property
    def has_stepped(self) -> bool:
        """Otherwise gradients are accumulating, and a checkpoint would lose them."""
        return self._trainer.global_step != self._step

    def after_step(self, validation_is_next: bool, expects_stop: bool) -> None:
        step, every = self._trainer.global_step, self._settings.checkpoint_every_steps
        if self._step == self._first_step and self._ranks.rank == 0:
            self._writer.expect(self._state.bytes_to_copy())
        self._step = step
        save = self._is_cut_short() or bool(every and step // every > self._saved_step // every)
        stop = False
        now, earlier = time.monotonic(), self._stepped_at
        self._stepped_at = now
        is_due = validation_is_next or expects_stop or step >= self._next_agreement
        if is_due or (self._heartbeat.stop_requested and self._all_stop_here(step, now - earlier)):
            stop, due, validation_is_long = self._agree(step)
            save |= stop or due or (validation_is_next and validation_is_long)
        if save:
            self._save(mid_epoch=True)
        if stop:
            raise Stopped

    def end_training(self) -> None:
        # A step that cuts its epoch short was saved at once, so that a higher limit continues that epoch.
        is_saved = self._is_cut_short() and self._saved_step == self._trainer.global_step
        if self._trainer.current_epoch > self._first_epoch and not is_saved:
            self._save(mid_epoch=False)

    def wait_for_upload(self) -> None:
        left = STOP_SECONDS - _EXIT_SECONDS - self._heartbeat.stopping_seconds
        self._writer.wait_for_upload(left if self._heartbeat.stop_requested else _UPLOAD_SECONDS)

    # Stopping during a validation or a test

    def begin_evaluation(self) -> None:
        self._validating_since = time.monotonic()

    def leave_evaluation_if_stopping(self) -> None:
        stop = self._strategy.any_in_step(self._heartbeat.stop_requested)
        if stop and self._saved_step == self._trainer.global_step:
            self._left_evaluation = True
            raise StopIteration  # Lightning takes this for the end of the data

    def end_evaluation(self) -> None:
        if any(self._ranks.gather(self._left_evaluation)):
            raise Stopped
        if not self._trainer.sanity_checking:
            self._validation_seconds = time.monotonic() - self._validating_since

    def _all_stop_here(self, step: int, seconds: float) -> bool:
        """Steps that have just turned slow must not wait for an agreement that was planned for quick ones."""
        return self._ranks.world == 1 or (
            seconds > _AGREEMENT_SECONDS and self._ranks.all_arrive(f"stop/{self.subfolder}/{step}")
        )

    def _agree(self, step: int) -> tuple[bool, bool, bool]:
        self._writer.check()
        now = time.monotonic()
        stop, due, validation_seconds, step_seconds = self._ranks.all_reduce_max(
            self._heartbeat.stop_requested,
            self._ranks.rank == 0 and now - self._saved_at >= self._seconds_between_saves(),
            self._validation_seconds,
            (now - self._agreed_at) / (step - self._agreed_step),
        )
        self._agreed_at, self._agreed_step = now, step
        self._next_agreement = step + min(_AGREEMENT_STEPS, int(_AGREEMENT_SECONDS / max(step_seconds, 1e-6)))
        return bool(stop), bool(due), validation_seconds > _LONG_VALIDATION_SECONDS

    def _seconds_between_saves(self) -> float:
        settings = self._settings
        if settings.checkpoint_every_seconds or settings.checkpoint_every_steps:
            return settings.checkpoint_every_seconds or math.inf
        return max(_DEFAULT_SECONDS, self._saving_seconds / _SAVING_SHARE)

    def _save(self, mid_epoch: bool) -> None:
        began, step = time.monotonic(), self._trainer.global_step
        earlier = self._ranks.stopwatch.switch(Part.CHECKPOINTS)
        # The timer decides again on resume, so that max-time can be raised.
        should_stop = self._trainer.should_stop and not self._is_out_of_time()
        checkpoint, pieces = self._state.capture(mid_epoch, should_stop, self._writer.make_room())
        if self._strategy.splits_model:
            self._writer.write_sharded(checkpoint, pieces, step, self._ranks)
        elif self._ranks.rank == 0:
            self._writer.write(checkpoint, step)
        self._saved_step, self._saved_at = step, time.monotonic()
        self._saving_seconds = self._saved_at - began
        self._ranks.stopwatch.switch(earlier)
        self._ranks.stopwatch.count_save()

    def _is_cut_short(self) -> bool:
        return self._trainer.global_step >= self._trainer.max_steps > 0 or self._is_out_of_time()

    def _is_out_of_time(self) -> bool:
        if not self._trainer.should_stop:
            return False
        timers = [it for it in callbacks_of(self._trainer) if isinstance(it, Timer)]
        expired = any((left := it.time_remaining()) is not None and left <= 0 for it in timers)
        return bool(timers) and self._ranks.broadcast(expired, 0)
