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

# With no cadence given, a job saves this often, or less often if saving would pass this share of the time.
_SAVE_INTERVAL_SECONDS = 60
_MOST_SAVING_SHARE = 0.02
# The ranks need a round trip to agree on saving or stopping, so quick steps share one.
_AGREEMENT_INTERVAL_SECONDS = 0.25
_MOST_STEPS_PER_AGREEMENT = 8
# A stop waits for a shorter validation. A longer one gets a checkpoint first, and can then be left.
_LONG_VALIDATION_SECONDS = 5
# A finished job waits this long for SageMaker's upload. A stopped one waits until only the margin is left.
_UPLOAD_WAIT_SECONDS = 15
_EXIT_MARGIN_SECONDS = 5


class Stopped(BaseException):
    """Raised on every rank at the same step, once that step is saved."""


class CheckpointManager:
    def __init__(self, state: TrainingState, job: Job, settings: Settings, heartbeat: Heartbeat) -> None:
        self._trainer = state.trainer
        self._ranks = state.ranks
        self._state = state
        self._job = job
        self._settings = settings
        self._heartbeat = heartbeat
        self._writer = CheckpointWriter(job.checkpoint_dir, 0, ())
        self.subfolder = ""
        self._step = self._saved_step = self._agreed_step = self._next_agreement = 0
        self._saved_at = self._agreed_at = self._validating_since = time.monotonic()
        self._saving_seconds = 0.0
        self._validation_seconds = math.inf
        self._left_evaluation = False

    def open_folder(self) -> LoadedCheckpoint | None:
        """Return the checkpoint to resume from, if there is one."""
        resume_from = self._settings.resume_from
        latest, last, damaged = find_latest(self._job, resume_from, self._ranks, self.subfolder)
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
        if self._step == self._first_step and self._ranks.rank == 0:
            self._writer.expect(self._state.bytes_to_copy())
        self._step = self._trainer.global_step
        step_seconds = time.monotonic() - self._stepped_at
        self._stepped_at += step_seconds
        every = self._settings.checkpoint_every_steps
        save = self._is_cut_short() or bool(every and self._step // every > self._saved_step // every)
        stop = False
        is_planned = validation_is_next or expects_stop or self._step >= self._next_agreement
        if is_planned or (self._heartbeat.stop_requested and self._all_stop_here(step_seconds)):
            stop, time_is_up, validation_is_long = self._agree()
            save |= stop or time_is_up or (validation_is_next and validation_is_long)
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
        left = STOP_SECONDS - _EXIT_MARGIN_SECONDS - self._heartbeat.stopping_seconds
        self._writer.wait_for_upload(left if self._heartbeat.stop_requested else _UPLOAD_WAIT_SECONDS)

    # Stopping during a validation or a test

    def begin_evaluation(self) -> None:
        self._validating_since = time.monotonic()

    def leave_evaluation_if_stopping(self) -> None:
        stop = self._state.strategy.any_in_step(self._heartbeat.stop_requested)
        if stop and self._saved_step == self._trainer.global_step:
            self._left_evaluation = True
            raise StopIteration  # Lightning takes this for the end of the data

    def end_evaluation(self) -> None:
        if any(self._ranks.gather(self._left_evaluation)):
            raise Stopped
        if not self._trainer.sanity_checking:
            self._validation_seconds = time.monotonic() - self._validating_since

    def _all_stop_here(self, step_seconds: float) -> bool:
        """Steps that have just turned slow must not wait for an agreement that was planned for quick ones."""
        is_slow = step_seconds > _AGREEMENT_INTERVAL_SECONDS
        meeting = f"stop/{self.subfolder}/{self._step}"
        return self._ranks.world == 1 or (is_slow and self._ranks.all_arrive(meeting))

    def _agree(self) -> tuple[bool, bool, bool]:
        """Whether to stop, whether it is time to save, and whether a validation takes long."""
        self._writer.check()
        now = time.monotonic()
        stop, time_is_up, validation_seconds, step_seconds = self._ranks.all_reduce_max(
            self._heartbeat.stop_requested,
            self._ranks.rank == 0 and now - self._saved_at >= self._seconds_between_saves(),
            self._validation_seconds,
            (now - self._agreed_at) / (self._step - self._agreed_step),
        )
        self._agreed_at = now
        self._agreed_step = self._step
        steps_per_interval = int(_AGREEMENT_INTERVAL_SECONDS / max(step_seconds, 1e-6))
        self._next_agreement = self._step + min(_MOST_STEPS_PER_AGREEMENT, steps_per_interval)
        return bool(stop), bool(time_is_up), validation_seconds > _LONG_VALIDATION_SECONDS

    def _seconds_between_saves(self) -> float:
        settings = self._settings
        if settings.checkpoint_every_seconds or settings.checkpoint_every_steps:
            return settings.checkpoint_every_seconds or math.inf
        return max(_SAVE_INTERVAL_SECONDS, self._saving_seconds / _MOST_SAVING_SHARE)

    def _save(self, mid_epoch: bool) -> None:
        began = time.monotonic()
        # The timer decides again on resume, so that max-time can be raised.
        should_stop = self._trainer.should_stop and not self._is_out_of_time()
        self._saved_step = self._trainer.global_step
        with self._ranks.stopwatch.timing(Part.CHECKPOINTS):
            checkpoint, pieces = self._state.capture(mid_epoch, should_stop, self._writer.make_room())
            if self._state.strategy.splits_model:
                self._writer.write_sharded(checkpoint, pieces, self._saved_step, self._ranks)
            elif self._ranks.rank == 0:
                self._writer.write(checkpoint, self._saved_step)
        self._saved_at = time.monotonic()
        self._saving_seconds = self._saved_at - began
        self._ranks.stopwatch.count_save()

    def _is_cut_short(self) -> bool:
        return self._trainer.global_step >= self._trainer.max_steps > 0 or self._is_out_of_time()

    def _is_out_of_time(self) -> bool:
        if not self._trainer.should_stop:
            return False
        timers = [it for it in callbacks_of(self._trainer) if isinstance(it, Timer)]
        expired = any((left := it.time_remaining()) is not None and left <= 0 for it in timers)
        return bool(timers) and self._ranks.broadcast(expired, 0)
