"""Saved state often holds paths, and a restarted job may have the same folder somewhere else."""

from typing import Any


def with_moved_folder(state: Any, old: Any, new: Any) -> Any:
    if type(state) is dict:
        return {
            with_moved_folder(key, old, new): with_moved_folder(it, old, new) for key, it in state.items()
        }
    if type(state) in (list, tuple):
        return type(state)(with_moved_folder(item, old, new) for item in state)
    is_inside = isinstance(state, str) and old and f"{state}/".startswith(f"{old}/")
    return f"{new}{state.removeprefix(str(old))}" if is_inside else state
