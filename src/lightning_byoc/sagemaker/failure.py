"""Why a job failed, in the form that SageMaker shows as its FailureReason."""

import errno
import re
import shutil
import sys
import traceback
from dataclasses import dataclass
from pathlib import Path

REASON_LIMIT = 1024
_CAUSE_LIMIT = 700
_COLLECTIVE_ERROR = re.compile(r"gloo[/\\]transport|NCCL (error|communicator)|ncclRemoteError|\bDist\w*Error")


class JobError(Exception):
    """A mistake that the user can mend. Its message says it all, so it gets no traceback."""


@dataclass(frozen=True)
class Failure:
    host: str
    cause: str
    rank: int | None = None
    stack: str = ""
    # A broken collective is usually the echo of another rank's trouble, so it is reported last.
    echo: bool = False

    @classmethod
    def from_exception(cls, error: BaseException, host: str, rank: int | None = None) -> "Failure":
        if isinstance(error, JobError):
            return cls(host, _sendable(str(error)), rank, echo=_is_echo(str(error)))
        frames = traceback.extract_tb(error.__traceback__)
        stack = "\n".join(f"  {f.filename}:{f.lineno} in {f.name}" for f in reversed(frames))
        cause = f"{type(error).__name__}: {_without_inner_traceback(str(error))}{_hint(error)}"
        return cls(host, _sendable(cause), rank, _sendable(stack), echo=_is_echo(cause))

    def __str__(self) -> str:
        where = self.host if self.rank is None else f"{self.host} (rank {self.rank})"
        if self.cause.startswith(f"{self.host} "):
            return self.cause
        if not self.stack:
            return f"{where}: {self.cause}"[:REASON_LIMIT]
        return f"{where}: {self.cause[:_CAUSE_LIMIT]}\nInnermost call first:\n{self.stack}"[:REASON_LIMIT]

    def report(self, failure_file: Path) -> None:
        print(f"Job failed. {self}", file=sys.stderr, flush=True)
        try:
            failure_file.parent.mkdir(parents=True, exist_ok=True)
            failure_file.write_text(str(self), encoding="utf-8")
        except OSError as error:
            print(f"Could not write {failure_file}: {error}", file=sys.stderr, flush=True)


def _is_echo(cause: str) -> bool:
    return bool(_COLLECTIVE_ERROR.search(cause.partition("\n")[0]))


def _sendable(text: str) -> str:
    """Short enough for a heartbeat, and free of the surrogates that undecodable file names carry."""
    return text[:REASON_LIMIT].encode(errors="backslashreplace").decode()


def _without_inner_traceback(message: str) -> str:
    """torch puts a loader worker's traceback inside the message, with the real cause last."""
    intro, found, inner = message.partition("Original Traceback (most recent call last):\n")
    if not found:
        return message
    cause = " ".join(line for line in inner.splitlines() if line and not line.startswith(" "))
    return f"{cause} ({intro.strip()})"


def _hint(error: BaseException) -> str:
    if re.search(r"[Bb]us error|shared memory|</torch_", str(error)) and Path("/dev/shm").is_dir():
        megabytes = shutil.disk_usage("/dev/shm").total // 2**20
        return f" Loader workers pass batches through /dev/shm, which has {megabytes} MB: raise --shm-size."
    if isinstance(error, OSError) and error.errno == errno.ENOSPC:
        return " (the disk is full)"
    return ""
