"""Changing a supervisor's environment while its other threads look for the other hosts.

glibc reads the environment during a name look-up, with no lock. Adding a variable can move it,
and the look-up then crashes the process.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_turn = threading.Condition()
_looking_up: list[threading.Thread] = []


@contextmanager
def looking_up_names() -> Iterator[None]:
    """Look-ups do not wait for each other, because one can block for seconds."""
    with _turn:
        _looking_up.append(threading.current_thread())
    try:
        yield
    finally:
        with _turn:
            _looking_up.remove(threading.current_thread())
            _turn.notify_all()


def set_variable(name: str, value: str) -> None:
    with _turn:
        _turn.wait_for(lambda: not _looking_up)
        os.environ[name] = value
