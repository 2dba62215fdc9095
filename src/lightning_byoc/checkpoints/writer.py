"""A folder of checkpoints that SageMaker syncs with S3 while the job runs.

The sync may copy any file at any moment. So a file gets its name only once it is complete, and no
name is used twice.
"""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import BinaryIO

import torch

from lightning_byoc.checkpoints import file_names
from lightning_byoc.checkpoints.file_names import sequence
from lightning_byoc.checkpoints.latest import Found
from lightning_byoc.checkpoints.retention import Retention
from lightning_byoc.checkpoints.serialization import tensor_bytes
from lightning_byoc.checkpoints.shards import write_shard
from lightning_byoc.checkpoints.staging import StagingBuffer
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.sync import (
    until_complete,
)

# Training waits for a smaller checkpoint, which takes milliseconds. A larger one is written behind it.
_BACKGROUND_BYTES = 32 * 2**20


class CheckpointWriter:
    def __init__(self, path: Path, found: Found) -> None:
        self._path = path
        self._sequence = max(map(sequence, found.names), default=0)
        self._retention = Retention(path, found)
        self._staging = StagingBuffer()
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def expect(self, size: int) -> None:
        """Get the memory for a large checkpoint ready while training goes on."""
        if size >= _BACKGROUND_BYTES:
            self._writing = self._thread.submit(self._staging.reserve, size)

    def make_room(self) -> StagingBuffer:
        """Where to copy the next checkpoint's tensors, once the last one has been written."""
        self.flush()
        self._staging.reuse()
        return self._staging

    def write(
        self,
        checkpoint: StateDict,
        pieces: deque[torch.Tensor] | None,
        packs: set[str],
        step: int,
        ranks: DistContext,
    ) -> None:
        """Every rank must call this, with the packs that its host needs. Only rank 0 has the checkpoint.

        Nothing may change that afterwards. `pieces` are this rank's, if the model is split.
        """
        self.flush()
        self._sequence += 1
        name = file_names.checkpoint_name(self._sequence, step)
        files: dict[str, Callable[[BinaryIO], None]] = {}
        if pieces is not None:
            files[file_names.shard_name(name, ranks.rank)] = partial(write_shard, pieces)
        if ranks.rank == 0:
            files[name] = partial(torch.serialization.save, checkpoint)  # the user's code may wrap torch.save
        self._retention.make_way_for(name, list(files), packs, ranks)

        def write() -> None:
            for file, save in files.items():
                self._write_file(file, save)

        if tensor_bytes([checkpoint, *(pieces or ())]) < _BACKGROUND_BYTES:
            write()
        else:
            self._writing = self._thread.submit(write)

    def flush(self) -> None:
        if self._writing:
            self._writing.result()

    def check(self) -> None:
        """Raise the error of a write that has failed, without waiting for one that goes on."""
        if self._writing and self._writing.done():
            self.flush()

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
