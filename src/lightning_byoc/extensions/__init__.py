"""Optional features. Each is a folder that a fork can delete, and so is this package as a whole."""

import pkgutil
from importlib import import_module

from lightning_byoc.runtime.extension import Extension


def find_extensions() -> tuple[Extension, ...]:
    """Each folder here names its class as EXTENSION. An error in importing one is the job's failure."""
    folders = [it.name for it in pkgutil.iter_modules(__path__) if it.ispkg]
    return tuple(import_module(f"{__name__}.{name}").EXTENSION() for name in folders)
