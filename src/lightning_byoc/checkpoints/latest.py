"""All ranks agree on one checkpoint, even when their hosts hold different ones."""

import pickle
import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_byoc.checkpoints.file_names import checkpoint_of, checkpoints_in, sequence, shard_name
from lightning_byoc.checkpoints.host_files import HostFiles
from lightning_byoc.checkpoints.serialization import OWN_KEY, from_plain
from lightning_byoc.checkpoints.shards import with_stored_tensors
from lightning_byoc.checkpoints.upgrade import CHECKPOINT_VERSION, upgrade_checkpoint
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job


@dataclass(frozen=True)
class LoadedCheckpoint:
    name: str
    content: dict[str, Any]
    files: HostFiles
    # As opposed to an earlier job's, given by resume-from.
    is_own: bool = True

    @property
    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.content[OWN_KEY]
        return state


def find_latest(
    job: Job, resume_from: str | None, ranks: DistContext, subfolder: str = ""
) -> tuple[LoadedCheckpoint | None, int, list[str]]:
    """The newest complete checkpoint, the highest number in use, and the names that were skipped.

    Every rank must call this.
    """
    folder = job.checkpoint_dir / subfolder
    folder.mkdir(exist_ok=True)
    chosen, seen, damaged = _newest(checkpoints_in(folder, "*"), ranks)
    # A restarted job has got further than the one that it started from.
    if resume_from and not chosen:
        chosen, _, _ = _newest(_earlier_checkpoints(job, resume_from, subfolder), ranks)
        if not (chosen or subfolder):
            raise JobError(f"resume-from is '{resume_from}', but that channel holds no usable checkpoint.")
        chosen = chosen and replace(chosen, is_own=False)
    if seen and not chosen:
        ranks.print(f"Warning: none of the checkpoints in {folder} is usable, so training starts over.")
    return chosen, max(map(sequence, seen), default=0), damaged


def fit_subfolder(number: int) -> str:
    """Each later fit of a script keeps its checkpoints apart from those of the first."""
    return f"fit-{number}" if number > 1 else ""


def _earlier_checkpoints(job: Job, channel: str, subfolder: str) -> list[Path]:
    top = job.channels[channel].folder
    files = checkpoints_in(top, "*") or checkpoints_in(top, "**/*")
    files = [file for file in files if not re.fullmatch(r"fit-\d+", file.parent.name) or file.parent == top]
    if len(jobs := sorted({str(file.parent.relative_to(top)) for file in files})) > 1:
        raise JobError(f"channel '{channel}' holds the checkpoints of several jobs {jobs}. Point it at one.")
    return checkpoints_in(files[0].parent / subfolder, "*") if files else []


def _newest(files: list[Path], ranks: DistContext) -> tuple[LoadedCheckpoint | None, list[str], list[str]]:
    """The choice, every name that any host holds, and the names that were skipped."""
    held = HostFiles(files, ranks)
    names = sorted({checkpoint_of(Path(name)) for name in held.names}, key=lambda it: (-sequence(it), it))
    for position, name in enumerate(names):
        lacking = [name]
        if held.holders([name]):
            content = _open(held.fetch([name])[name])
            shards = [shard_name(name, rank) for rank in range(content[OWN_KEY]["shards"])]
            if not (lacking := sorted({*shards} - held.holders(shards).keys())):
                content = with_stored_tensors(content, name, held)
                return LoadedCheckpoint(name, content, held), names, names[:position]
        state = "torn or damaged" if lacking[0] in held.names else "missing"
        skipped = "is passed over" if lacking == [name] else f"{name} is skipped"
        ranks.print(f"Warning: {lacking[0]} is {state}, and {skipped}.")
    held.close()
    return None, names, names


def _open(file: Path) -> dict[str, Any]:
    """The tensors are mapped, so a rank takes into memory only what it uses."""
    load = partial(torch.load, file, map_location="cpu", weights_only=True, mmap=True)
    try:
        checkpoint = load()
        version = checkpoint[OWN_KEY]["format_version"]
    except (pickle.UnpicklingError, RuntimeError, LookupError, TypeError) as error:
        raise JobError(f"{file.name} is whole, but this container did not write it. Move it away.") from error
    if version > CHECKPOINT_VERSION:
        raise JobError(
            f"{file.name} has format {version}, but this release reads up to {CHECKPOINT_VERSION}. Upgrade."
        )
    # A mapping holds its pages until its last tensor goes. An optimizer keeps its tensors for good, so
    # the weights, which are soon copied, and the best ones, which are soon beaten, each get their own.
    checkpoint[OWN_KEY]["best"] = load()[OWN_KEY]["best"]
    return upgrade_checkpoint(from_plain(checkpoint | {"state_dict": load()["state_dict"]}))
