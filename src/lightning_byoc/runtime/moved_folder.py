"""Saved state often holds paths, and a restarted job may have the same folder somewhere else."""

from typing import Any


def with_moved_folder(state: Any, old: Any, new: Any) -> Any:
    if type(state) is dict:
        return dict(with_moved_folder(list(state.items()), old, new))
    if type(state) in (list, tuple):
        return type(state)(with_moved_folder(item, old, new) for item in state)
    is_inside = isinstance(state, str) and old and f"{state}/".startswith(f"{old}/")
    return f"{new}{state.removeprefix(str(old))}" if is_inside else state
