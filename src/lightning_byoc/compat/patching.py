"""Change one object for a while, where Lightning has no hook."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patch_method(owner: object, method: str, replacement: Any) -> Iterator[None]:
    """Shadow a method of one object for a while, where Lightning has no hook."""
    earlier = vars(owner).get(method)
    vars(owner)[method] = replacement
    try:
        yield
    finally:
        del vars(owner)[method]
        if earlier:
            vars(owner)[method] = earlier
