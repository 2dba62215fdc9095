"""Whether a loader reads a channel that SageMaker has sharded. A channel's name says nothing about that."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.seeds import seeded
from lightning_byoc.sagemaker.job import SOURCE_CHANNEL, Job
from lightning_byoc.sagemaker.settings import Settings

_COMPARED_SAMPLES = 16
_DEPTH = 6


def is_sharded(dataset: Any, size: int, job: Job, settings: Settings, ranks: DistContext) -> bool:
    """`size` is the number of samples. Every rank must call this."""
    not_data = (SOURCE_CHANNEL, settings.resume_from)
    kinds = {channel.sharded for name, channel in job.channels.items() if name not in not_data}
    if len(kinds) < 2 or ranks.world == ranks.per_host:
        return kinds == {True}
    # The job has channels of both kinds. A loader reads a sharded one if its hosts hold different samples.
    if len(set(ranks.gather(size))) > 1:
        return True
    indices = np.unique(np.linspace(0, len(dataset) - 1, min(len(dataset), _COMPARED_SAMPLES), dtype=int))
    with seeded(0):
        samples = [checksum(_content(dataset[index], str(job.root), _DEPTH)) for index in indices.tolist()]
    return len(set(ranks.gather(checksum(samples))[:: ranks.per_host])) > 1


def _content(value: Any, root: str, depth: int) -> Any:
    """Without what differs between two hosts that hold the same files: their paths and addresses."""
    if isinstance(value, Tensor | np.generic | bytes | int | float):
        return value
    if isinstance(value, np.ndarray | Image.Image):
        return np.asarray(value) if getattr(value, "dtype", None) != np.object_ else None
    if isinstance(value, str) or hasattr(value, "__fspath__"):
        return str(value).replace(root, "")
    parts = value if isinstance(value, Mapping | list | tuple) else getattr(value, "__dict__", ())
    items = parts.values() if isinstance(parts, Mapping) else parts
    return [_content(item, root, depth - 1) for item in items] if depth else None
