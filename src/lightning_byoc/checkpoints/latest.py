"""All ranks agree on one checkpoint, even when their hosts hold different ones."""

import pickle
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lightning_byoc.checkpoints.file_names import (
    PACKS,
    checkpoint_of,
    checkpoints_in,
    packs_in,
    sequence,
    shard_name,
)
from lightning_byoc.checkpoints.host_files import HostFiles
from lightning_byoc.checkpoints.packs import packs_of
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


@dataclass(frozen=True)
class Found:
    latest: LoadedCheckpoint | None
    # Every checkpoint of which any host holds a file, newest first.
    names: list[str]
    # Why each one that is newer than `latest` cannot be used.
    skipped: dict[str, str]


def find_latest(
    job: Job, resume_from: str | None, ranks: DistContext, subfolder: str, follows_crash: bool
) -> Found:
    """Every rank must call this."""
    folder = job.checkpoint_dir / subfolder
    folder.mkdir(exist_ok=True)
    found = _newest(folder, ranks)
    # A crash during the very first save leaves a part of it, and no work is lost by starting again.
    was_never_whole = all(
        sequence(name) == 1 and why.endswith("missing") for name, why in found.skipped.items()
    )
    if not (follows_crash and was_never_whole):
        _require_one(found, str(folder))
    # A restarted job has got further than the one that it started from.
    if resume_from and not found.latest:
        earlier = _newest(_earlier_folder(job, resume_from) / subfolder, ranks)
        _require_one(earlier, f"the channel '{resume_from}'")
        if not (earlier.latest or subfolder):
            raise JobError(f"resume-from is '{resume_from}', but that channel holds no usable checkpoint.")
        return replace(found, latest=earlier.latest and replace(earlier.latest, is_own=False))
    return found


def _require_one(found: Found, where: str) -> None:
    if found.skipped and not found.latest:
        raise JobError(
            f"{where} holds no usable checkpoint: {'; '.join([*found.skipped.values()][:3])}. The files are "
            "left as they are. Complete them, or give the job an empty checkpoint folder to start over."
        )


def fit_subfolder(number: int) -> str:
    """Each later fit of a script keeps its checkpoints apart from those of the first."""
    return f"fit-{number}" if number > 1 else ""


def saved_fits(job: Job, resume_from: str | None, ranks: DistContext) -> dict[str, dict[str, Any] | None]:
    """By subfolder, what each fit that has checkpoints was. Every rank must call this."""
    found: dict[str, dict[str, Any] | None] = {}
    tops = [job.checkpoint_dir, *([_earlier_folder(job, resume_from)] if resume_from else [])]
    for top in tops if ranks.local_rank == 0 else ():
        for folder in (top, *top.glob("fit-*")):
            name = folder.name if folder != top else ""
            for file in checkpoints_in(folder):
                found.setdefault(name, None)
                with suppress(Exception):  # `find_latest` says what is wrong with it
                    state = torch.load(file, map_location="cpu", weights_only=True, mmap=True)[OWN_KEY]
                    found[name] = found[name] or from_plain(state.get("fit"))
                    break
    everyones = ranks.gather(found)
    return {
        name: next(filter(None, (it.get(name) for it in everyones)), None)
        for each in everyones
        for name in each
    }


def _earlier_folder(job: Job, channel: str) -> Path:
    top = job.channels[channel].folder
    files = checkpoints_in(top, "*") or checkpoints_in(top, "**/*")
    files = [file for file in files if not re.fullmatch(r"fit-\d+", file.parent.name) or file.parent == top]
    if len(jobs := sorted({str(file.parent.relative_to(top)) for file in files})) > 1:
        raise JobError(f"channel '{channel}' holds the checkpoints of several jobs {jobs}. Point it at one.")
    return files[0].parent if files else top


def _newest(folder: Path, ranks: DistContext) -> Found:
    held = HostFiles([*checkpoints_in(folder, "*"), *packs_in(folder)], ranks)
    names = sorted({checkpoint_of(Path(it)) for it in held.names if sequence(it)})
    names.sort(key=sequence, reverse=True)
    skipped: dict[str, str] = {}
    for name in names:
        lacking = [name]
        if held.holders([name]):
            content = _open(held.fetch([name])[name])
            parts = [shard_name(name, rank) for rank in range(content[OWN_KEY]["shards"])]
            parts += sorted(packs_of(content[OWN_KEY]["files"]))
            if not (lacking := sorted({*parts} - held.holders(parts).keys())):
                content = with_stored_tensors(content, name, held)
                return Found(LoadedCheckpoint(name, content, held), names, skipped)
        part = lacking[0] if sequence(lacking[0]) else f"{PACKS}/{lacking[0]}"
        skipped[name] = f"{part} is {'torn or damaged' if lacking[0] in held.names else 'missing'}"
        outcome = "is passed over" if lacking == [name] else f"{name} is skipped"
        ranks.print(f"Warning: {skipped[name]}, and {outcome}.")
    held.close()
    return Found(None, names, skipped)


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
