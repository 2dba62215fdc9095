"""How the built-in recipes find their files in a channel, and tell one split from another."""

import gzip
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray

Split = Literal["train", "validation", "test"]

_HOLD_OUT = 0.05
_SPLIT_WORDS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "devel", "development", "eval"), "validation"),
    **dict.fromkeys(("t10k", "test", "testing"), "test"),
}


def visible_files(folder: Path) -> Iterator[Path]:
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        visited.add(Path(parent).resolve())
        folders[:] = sorted(n for n in folders if _is_visible(n) and Path(parent, n).resolve() not in visited)
        yield from (Path(parent, name) for name in sorted(names) if _is_visible(name))


def _is_visible(name: str) -> bool:
    # Beside hidden files: what macOS adds to an archive, and Excel to a folder.
    return not name.startswith((".", "__MACOSX", "~$"))


def contents(folder: Path) -> str:
    """For a message about a folder that does not hold what it should."""
    names = [str(file.relative_to(folder)) for file in visible_files(folder)]
    return f"It holds: {', '.join(names[:5])}{', ...' if names[5:] else '.'}" if names else "It is empty."


def split_of(relative: Path) -> Split:
    """The word nearest the file decides, so that `test-run/train/1.png` is for training."""
    words = re.findall(r"t10k|[A-Z]?[a-z]+|[A-Z]+", str(relative).replace("T10K", "t10k"))
    return next((_SPLIT_WORDS[w.lower()] for w in reversed(words) if w.lower() in _SPLIT_WORDS), "train")


def on_any_host(splits: Iterable[Split]) -> set[Split]:
    """A sharded channel gives each host other files, yet all must treat a split alike."""
    return set().union(*every_ranks(set(splits)))


def split_to_score(wanted: Split, held: Iterable[Split]) -> Split | None:
    """A validation or test channel may hold any split's files. Those meant for scoring come first."""
    present = on_any_host(held)
    preferred: list[Split] = [wanted, "test", "validation", "train"]
    return next((split for split in preferred if split in present), None)


def every_ranks(value: Any) -> list[Any]:
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def open_unpacked(file: Path) -> Any:
    # Browsers unpack a download and keep its .gz name, so the content decides.
    with file.open("rb") as stream:
        return gzip.open(file) if stream.read(2) == b"\x1f\x8b" else file.open("rb")


def hold_out(count: int, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The rows to train on, and the 5% to validate on."""
    rows = np.random.RandomState(seed).permutation(count)
    held = max(round(count * _HOLD_OUT), count > 1)
    return rows[held:], rows[:held]
