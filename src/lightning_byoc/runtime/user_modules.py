"""Which of the imported modules are the user's own."""

import sys
from types import ModuleType

# These thousands come before any of the user's code. Searching them would take longer than a small epoch.
_PRELOADED = frozenset(sys.modules) - {"__main__"}


def modules_in(folder: str) -> dict[str, ModuleType | None]:
    later = {name: sys.modules.get(name) for name in list(sys.modules) if name not in _PRELOADED}
    return {
        name: module
        for name, module in later.items()
        if (file := str(getattr(module, "__dict__", {}).get("__file__"))).startswith(folder)
        and "site-packages" not in file
        and "lightning_byoc" not in name
    }
