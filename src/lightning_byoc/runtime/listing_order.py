"""Each disk lists a folder in an order of its own. Sorted, an index means one file on every host."""

import os
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from lightning_byoc.compat.patching import wrap_file_function


class _SortedEntries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Any) -> None:
        with entries:
            self._entries = iter(sorted(entries, key=attrgetter("name")))

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> Iterator[Any]:
        return self

    def close(self, *_: Any) -> None:
        """The folder has been read and closed already."""

    __exit__ = close


def sort_listings() -> None:
    """`glob`, `os.walk` and `pathlib` are built on these two."""
    wrap_file_function(os, "listdir", lambda stock, *given, **named: sorted(stock(*given, **named)))
    wrap_file_function(os, "scandir", lambda stock, *given, **named: _SortedEntries(stock(*given, **named)))
