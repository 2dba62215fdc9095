"""Which of the imported modules are the user's own."""

import sys
import sysconfig
from functools import cache
from types import ModuleType
from typing import Any

# These thousands come before any of the user's code. Searching them would take longer than a small epoch.
_PRELOADED = frozenset(sys.modules) - {"__main__"}
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def users_modules() -> dict[str, ModuleType]:
    later = [name for name in list(sys.modules) if name not in _PRELOADED]
    return {name: sys.modules[name] for name in later if is_users_module(name)}


def is_users_module(name: Any) -> bool:
    """The built-in recipes count, because they stand for the user's code."""
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if not isinstance(file, str) or name.startswith("lightning_byoc"):
        return str(name).startswith("lightning_byoc.recipes.")
    # torch's compiler writes modules to a cache, under names of its own.
    package = name.partition(".")[0]
    return name == "__main__" or (_is_users_file(file) and (package == name or package not in _PRELOADED))


def is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path or path.startswith(_STANDARD_LIBRARY)


@cache
def _is_users_file(file: str) -> bool:
    return file.startswith("/") and file.endswith(".py") and not is_installed(file)
