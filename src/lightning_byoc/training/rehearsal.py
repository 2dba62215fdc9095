"""What a rehearsed job tells `byoc rehearse` and `byoc verify` about its steps. A real job has none of it."""

import json
import os
from pathlib import Path
from time import monotonic, sleep
from typing import Any

from lightning import Trainer
from torch import Tensor

from lightning_byoc.runtime.checksums import bit_sum, checksum
from lightning_byoc.sagemaker.job import TRACE_VARIABLE, fault_step_file, step_file
from lightning_byoc.worker import Worker

_FAULT_SECONDS = 3


class RehearsalProbe:
    def __init__(self, trainer: Trainer, worker: Worker, rank: int) -> None:
        self._trainer = trainer
        self._heartbeat = worker.heartbeat
        self._rank = rank
        variables = os.environ if worker.job.cluster.rehearsal else {}
        shows_step = worker.job.cluster.rehearsal and rank == 0
        self._step_file = step_file(worker.job.root).open("r+b", buffering=0) if shows_step else None
        due = fault_step_file(worker.job.root)
        self._fault_step = int(due.read_bytes() or 0) if due.exists() else 0
        self._trace = variables.get(TRACE_VARIABLE)
        self._batches = 0

    def see_batch(self, batch: Any) -> None:
        if self._trace:
            self._batches += bit_sum(batch)

    def after_step(self, step: int) -> bool:
        """Return whether a fault is due at this step. Quick steps would otherwise outrun it."""
        if self._trace:
            self._write_trace(Path(self._trace, f"rank-{self._rank}.jsonl"), step)
        if self._step_file:
            self._step_file.write(f"{step:12}".encode())
            self._step_file.seek(0)
        if not 0 < self._fault_step <= step:
            return False
        self._fault_step = 0
        deadline = monotonic() + _FAULT_SECONDS
        while not self._heartbeat.stop_requested and monotonic() < deadline:
            sleep(0.01)
        return True

    def _write_trace(self, file: Path, step: int) -> None:
        state = self._trainer.lightning_module.state_dict()
        tensors = {name: checksum(value) for name, value in state.items() if isinstance(value, Tensor)}
        with file.open("a", encoding="utf-8") as lines:
            record = {"step": step, "rank": self._rank, "batch": self._batches, "tensors": tensors}
            lines.write(f"\n{json.dumps(record)}")
        self._batches = 0
