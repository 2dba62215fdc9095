"""Compare the ranks' samples. A channel's name says nothing of whether SageMaker has sharded it."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lightning_byoc.runtime.checksums import content_checksum
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.seeds import seeded
from lightning_byoc.sagemaker.job import SOURCE_CHANNEL, Job
from lightning_byoc.sagemaker.settings import Settings

_SAMPLES_TO_TELL_SHARDS, _SAMPLES_TO_CHECK = 16, 4


def host_folders(job: Job) -> list[Path]:
    """A sample may name its file, and these parts of the name differ between hosts."""
    folders = [job.root, job.source_dir, *(channel.folder for channel in job.channels.values())]
    return [*folders, *(folder.resolve() for folder in folders)]


def sharded_kinds(job: Job, settings: Settings) -> set[bool]:
    not_data = (SOURCE_CHANNEL, settings.resume_from)
    return {channel.sharded for name, channel in job.channels.items() if name not in not_data}


def hosts_hold_shards(job: Job, settings: Settings, ranks: DistContext) -> bool:
    return True in sharded_kinds(job, settings) and ranks.world > ranks.per_host


def is_sharded(dataset: Any, size: int, job: Job, settings: Settings, ranks: DistContext) -> bool:
    """`size` is the number of samples. Every rank must call this."""
    kinds = sharded_kinds(job, settings)
    if len(kinds) < 2 or ranks.world == ranks.per_host:
        return kinds == {True}
    # The job has channels of both kinds. A loader reads a sharded one if its hosts hold different samples.
    if len(set(ranks.gather(size))) > 1:
        return True
    samples = _sample_checksum(dataset, _SAMPLES_TO_TELL_SHARDS, host_folders(job))
    return len(set(ranks.gather(samples)[:: ranks.per_host])) > 1


def rank_with_other_samples(dataset: Any, job: Job, ranks_per_shard: int, ranks: DistContext) -> int | None:
    """The ranks of a shard must mean the same sample by the same index. Every rank must call this."""
    everyones = ranks.gather(_sample_checksum(dataset, _SAMPLES_TO_CHECK, host_folders(job)))
    others = [rank for rank, own in enumerate(everyones) if own != everyones[rank - rank % ranks_per_shard]]
    if not others:
        return None
    # A transform with an unseeded generator of its own never gives the same sample twice.
    again = ranks.gather(_sample_checksum(dataset, _SAMPLES_TO_CHECK, host_folders(job)))
    return others[0] if again == everyones else None


def _sample_checksum(dataset: Any, count: int, folders: Collection[Path]) -> int | None:
    # Its keys need not be numbers. A real fault shows when a batch is loaded.
    with suppress(Exception), seeded(0):
        indices = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), count), dtype=int))
        return content_checksum([dataset[index] for index in indices.tolist()], folders)
    return None
