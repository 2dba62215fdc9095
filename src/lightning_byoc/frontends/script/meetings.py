"""Where the ranks of a script meet outside its loops: at each call of a Trainer, at barriers, and at its end.

After a call, a script for one device runs on the first rank alone, up to its next meeting. The other
ranks then run the same lines, and find the files that the first one has saved.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lightning_byoc.compat.trainer import AFTER_SAVING, AFTER_SETUP
from lightning_byoc.data.sharding import sharded_kinds
from lightning_byoc.frontends.script.repeated_writes import RepeatedWrites
from lightning_byoc.frontends.script.shared_files import SharedFiles
from lightning_byoc.runtime import write_watch
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.log_lines import say
from lightning_byoc.worker import Worker

END, FIT = "the end of the script", "trainer.fit"


class Meetings:
    """Every rank must call each public method."""

    def __init__(self, worker: Worker, ranks: DistContext) -> None:
        self._ranks, self._heartbeat = ranks, worker.heartbeat
        self.files = SharedFiles(worker.workspace, ranks)
        self.writes = RepeatedWrites(worker.workspace, ranks, self.files)
        # What each host makes of its own shard before training is not the other hosts' data.
        self._holds_back = True in sharded_kinds(worker.job, worker.settings)
        self._is_ahead = False
        # Whether the last Trainer was one for one device, and whether one is running.
        self.follows_first = self.is_in_call = False
        # Whether the last checkpoint was a ModelCheckpoint's, which is sent at the end of training.
        self.saved_routinely = False
        # Whether the job is being stopped, as of the last call.
        self.is_stopping = False
        if ranks.world > 1:
            self.writes.install()
            ranks.peers.before_meeting, ranks.peers.on_barrier = self._release_others, self._on_barrier

    def arrive_at(self, call: str, error: BaseException | None = None) -> bool:
        """Return whether the other ranks take part. `error` has ended this rank's script."""
        ranks = self._ranks
        self._release_others()
        while True:
            arrivals = ranks.gather((call, self._heartbeat.stop_requested, error is not None))
            calls, stops, failures = zip(*arrivals, strict=True)
            self.is_stopping = any(stops)
            other = next((rank for rank, it in enumerate(calls) if it != calls[0]), None)
            if other is None:
                break
            # Only a fit needs the other ranks.
            if not self.follows_first or calls[0] == FIT or (calls[0] == END and FIT in calls):
                if error:
                    raise error
                if any(failures):
                    threading.Event().wait()  # the rank that has failed reports the cause
                raise JobError(
                    f"rank 0 has reached {calls[0]}, but rank {other} has reached {calls[other]}. Every "
                    "rank must make this call, so take it out of `if trainer.is_global_zero`."
                )
            if ranks.rank == 0 and call != END:
                return False
            if calls[0] == END and call != END:
                raise SystemExit  # the first rank has not made this call
        if error:
            say(f"Rank {ranks.rank} had no more part in the job, and ended with {error!r}.")
        with self._plain_writes():
            self.writes.publish()
        return True

    def leave_call(self) -> None:
        if self._ranks.world == 1:
            return
        self._exchange()
        self._holds_back = False
        if self.follows_first and self._ranks.rank:
            self.writes.appended_by_first = self._exchange()  # once the first rank has got that far
        self._is_ahead = self.follows_first and self._ranks.rank == 0

    def _release_others(self) -> None:
        if self._is_ahead:
            self._is_ahead = False
            self._exchange()

    def _on_barrier(self, name: str | None) -> None:
        ranks = self._ranks
        if self._holds_back:
            self.files.pass_over_changes()
            self._holds_back = name != AFTER_SETUP
        elif name == AFTER_SAVING and self.saved_routinely:
            pass
        # Listing the disk takes a while, and a step may hold a barrier.
        elif name or not self.is_in_call or ranks.all_reduce_max(write_watch.has_written())[0]:
            self._exchange()

    def _exchange(self) -> dict[Path, int]:
        with self._plain_writes():
            self._ranks.barrier()
            self.writes.publish()
            return self.files.exchange(only_firsts=self.follows_first)

    @contextmanager
    def _plain_writes(self) -> Iterator[None]:
        self.writes.is_paused = True
        try:
            yield
        finally:
            self.writes.is_paused = False
