"""Make `pytorch_lightning` and `lightning_fabric` other names for the modules of `lightning`.

They hold the same code, but their classes are other classes, which the container would not recognise.
"""

import importlib
import importlib.util
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_NEW_NAMES = {"pytorch_lightning": "lightning.pytorch", "lightning_fabric": "lightning.fabric"}


class _Alias(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        exists = name.partition(".")[0] in _NEW_NAMES and importlib.util.find_spec(_new_name(name))
        return ModuleSpec(name, self) if exists else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_new_name(module.__name__))


def alias_old_names() -> None:
    if not any(isinstance(finder, _Alias) for finder in sys.meta_path):
        for name in [name for name in sys.modules if name.partition(".")[0] in _NEW_NAMES]:
            del sys.modules[name]
        sys.meta_path.insert(0, _Alias())


def _new_name(name: str) -> str:
    package, dot, rest = name.partition(".")
    return _NEW_NAMES[package] + dot + rest
