"""Optional features. Each is a folder that a fork can delete, and so is this package as a whole."""

from contextlib import suppress

from lightning_byoc.runtime.extension import Extension

EXTENSIONS: list[Extension] = []

with suppress(ImportError):
    from lightning_byoc.extensions.fsdp import FSDP

    EXTENSIONS.append(FSDP())

with suppress(ImportError):
    from lightning_byoc.extensions.pipeline import Pipeline

    EXTENSIONS.append(Pipeline())

with suppress(ImportError):
    from lightning_byoc.extensions.tensor_parallel import TensorParallel

    EXTENSIONS.append(TensorParallel())

with suppress(ImportError):
    from lightning_byoc.extensions.data_hosts import DataHosts

    EXTENSIONS.append(DataHosts())
