"""A folder of checkpoints that SageMaker syncs with S3 while the job runs.

The sync may copy any file at any moment. So a file gets its name only once it is complete, no name
is used twice, and nothing is deleted while it is the best that S3 has.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from lightning_byoc.checkpoints import file_names
from lightning_byoc.checkpoints.file_names import checkpoint_of, checkpoints_in, sequence
from lightning_byoc.checkpoints.serialization import tensor_bytes
from lightning_byoc.checkpoints.shards import write_shard
from lightning_byoc.checkpoints.staging import StagingBuffer
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.sync import (
    IGNORED,
    UPLOADED,
    UPLOADING,
    marker,
    remove_with_markers,
    until_complete,
)

KEEP = 3
# Training waits for a smaller checkpoint, which takes milliseconds. A larger one is written behind it.
_BACKGROUND_BYTES = 32 * 2**20


class CheckpointWriter:
    def __init__(self, path: Path, last_sequence: int, damaged: Collection[str]) -> None:
        self._path = path
        self._sequence = last_sequence
        self._damaged = damaged
        self._staging = StagingBuffer()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        # This rank's files of each checkpoint that it has written.
        self._written: dict[str, list[Path]] = {}

    def expect(self, size: int) -> None:
        """Get the memory for a large checkpoint ready while training goes on."""
        if size >= _BACKGROUND_BYTES:
            self._writing = self._thread.submit(self._staging.reserve, size)

    def make_room(self) -> StagingBuffer:
        """Where to copy the next checkpoint's tensors, once the last one has been written."""
        self.flush()
        self._staging.reuse()
        return self._staging

    def write(self, checkpoint: dict[str, Any], step: int) -> None:
        """Only rank 0 calls this. Nothing may change the checkpoint afterwards."""
        name = self._next_name(step)

        def write() -> None:
            self._write_file(name, partial(torch.save, checkpoint))
            names = [file.name for file in checkpoints_in(self._path)]
            uploaded = [it for it in names if marker(self._path / it, UPLOADED).exists()]
            self._prune(names, uploaded, KEEP, self._sequence)

        self._start(write, tensor_bytes(checkpoint))

    def write_sharded(
        self, checkpoint: dict[str, Any], pieces: deque[torch.Tensor], step: int, ranks: DistContext
    ) -> None:
        """Every rank must call this."""
        name = self._next_name(step)
        # Only now is it known that every rank has written its part of the last checkpoint.
        held = {file.name for file in checkpoints_in(self._path) if file.name != name}
        uploaded = {earlier for earlier in self._written if self._is_uploaded(earlier)}
        everyones_held, everyones_uploaded = zip(*ranks.gather((held, uploaded)), strict=True)
        if ranks.local_rank == 0:
            uploaded = uploaded.intersection(*everyones_uploaded)
            self._prune(held.union(*everyones_held), uploaded, KEEP - 1, self._sequence - 1)

        def write() -> None:
            self._write_file(file_names.shard_name(name, ranks.rank), partial(write_shard, pieces))
            if ranks.rank == 0:
                self._write_file(name, partial(torch.save, checkpoint))

        self._start(write, tensor_bytes([checkpoint, *pieces]))

    def flush(self) -> None:
        if self._writing:
            self._writing.result()

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that goes on."""
        if self._writing and self._writing.done():
            self.flush()

    def wait_for_upload(self, seconds: float) -> None:
        """SageMaker promises no upload after the container exits. Where its sync shows, give it time."""
        self.flush()
        deadline = time.monotonic() + seconds
        if self._written and any(any(self._path.glob(f"*{suffix}")) for suffix in (UPLOADING, UPLOADED)):
            while not self._is_uploaded([*self._written][-1]) and time.monotonic() < deadline:
                time.sleep(0.05)

    def _next_name(self, step: int) -> str:
        self.flush()
        self._sequence += 1
        return file_names.checkpoint_name(self._sequence, step)

    def _start(self, write: Callable[[], None], size: int) -> None:
        if size < _BACKGROUND_BYTES:
            write()
        else:
            self._writing = self._thread.submit(write)

    def _write_file(self, name: str, save: Callable[[BinaryIO], None]) -> None:
        file = self._path / name
        try:
            with until_complete(file) as unfinished, unfinished.open("wb") as stream:
                save(stream)
                stream.flush()
                os.fsync(stream.fileno())
        except (OSError, RuntimeError) as error:
            # torch reports a failed write with an error of its own.
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise JobError(f"cannot write a checkpoint to {self._path}: {cause}") from error
        self._written.setdefault(checkpoint_of(file), []).append(file)

    def _is_uploaded(self, name: str) -> bool:
        return all(marker(file, UPLOADED).exists() for file in self._written[name])

    def _prune(self, names: Iterable[str], uploaded: Collection[str], keep: int, up_to: int) -> None:
        """Files with a number above `up_to` are being written by this host's other ranks."""
        usable = sorted((name for name in names if name not in self._damaged), key=sequence, reverse=True)
        kept = {*usable[:keep], *[name for name in usable if name in uploaded][:1]}
        for file in checkpoints_in(self._path, "*"):
            is_uploading = marker(file, UPLOADING).exists() and not marker(file, UPLOADED).exists()
            if checkpoint_of(file) not in kept and sequence(file.name) <= up_to and not is_uploading:
                remove_with_markers(file)
        self._written = {name: files for name, files in self._written.items() if name in kept}
        for abandoned in self._path.glob(f"checkpoint-*{IGNORED}"):
            if sequence(abandoned.name.removesuffix(IGNORED)) <= up_to:
                abandoned.unlink(missing_ok=True)
