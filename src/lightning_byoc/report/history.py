"""A job's earlier attempts. They are noted beside its checkpoints, which alone survive a spot restart."""

import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import Thread

from lightning_byoc.report.record import ATTEMPTS, Attempts, Restart
from lightning_byoc.sagemaker.sync import remove_with_markers, until_complete

_SAVE_SECONDS, _SAVE_SECONDS_IN_REHEARSAL = 10, 0.25


class History:
    def __init__(self, folder: Path | None, is_rehearsal: bool) -> None:
        """With no folder, nothing is read or saved."""
        self._folder, self._saved_at = folder, 0.0
        self._interval = _SAVE_SECONDS_IN_REHEARSAL if is_rehearsal else _SAVE_SECONDS
        self._files = sorted(folder.glob(f"attempts-{'[0-9]' * 9}.json")) if folder else []
        self._writer: Thread | None = None
        self.earlier = Attempts()
        for file in reversed(self._files):
            with suppress(OSError, ValueError):
                self.earlier = earlier = ATTEMPTS.validate_json(file.read_bytes())
                cause = earlier.ending or "The job was interrupted without warning."
                earlier.restarts.append(Restart(cause, earlier.step, is_exact=bool(earlier.ending)))
                break

    @property
    def is_due(self) -> bool:
        is_writing = self._writer and self._writer.is_alive()
        return bool(self._folder) and not is_writing and time.monotonic() - self._saved_at > self._interval

    def went_on_from(self, step: int) -> None:
        for restart in self.earlier.restarts:
            if restart.resumed is None and step >= 0:
                restart.resumed, restart.reached = step, max(step, restart.reached)

    def save(self, seconds: Sequence[float], step: int, steps_taken: int, ending: str | None) -> None:
        """A thread writes it, so that a host whose disk is busy still answers the others."""
        if not self._folder:
            return
        self.flush()
        earlier, self._saved_at = self.earlier, time.monotonic()
        total = [now + then for now, then in zip(seconds, earlier.seconds, strict=True)]
        attempts = Attempts(total, step, earlier.steps_taken + steps_taken, earlier.restarts, ending)
        self._writer = Thread(target=self._write, args=(self._folder, ATTEMPTS.dump_json(attempts)))
        self._writer.start()

    def flush(self) -> None:
        if self._writer:
            self._writer.join()

    def forget(self) -> None:
        self.flush()
        self._prune(keep=0)

    def _write(self, folder: Path, content: bytes) -> None:
        """Each version gets a new name, because SageMaker's sync may be reading the last one."""
        number = int(self._files[-1].stem.partition("-")[2]) + 1 if self._files else 1
        file = folder / f"attempts-{number:09}.json"
        with suppress(OSError):  # a full disk is reported by the checkpoint that meets it
            with until_complete(file) as unfinished:
                unfinished.write_bytes(content)
            self._files.append(file)
            self._prune(keep=2)

    def _prune(self, keep: int) -> None:
        while len(self._files) > keep:
            remove_with_markers(self._files.pop(0))
