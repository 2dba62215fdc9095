"""A host's log passes through its supervisor, which masks secrets in it, whoever has printed them."""

import faulthandler
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from lightning_byoc.sagemaker.known_secrets import without_secrets

# A line is held back until it ends, or is this long.
_LONGEST_LINE = 2**20
_LAST_LINES_SECONDS = 5


@contextmanager
def masked_log() -> Iterator[None]:
    # Two streams that go to one place share a pipe, which keeps their lines in order.
    streams = [(1, 2)] if os.path.sameopenfile(1, 2) else [(1,), (2,)]
    with ExitStack() as stack:
        for numbers in streams:
            stack.enter_context(_redirected(numbers))
        yield


@contextmanager
def _redirected(numbers: tuple[int, ...]) -> Iterator[None]:
    destination = os.dup(numbers[0])
    reading, writing = os.pipe()
    relay = threading.Thread(target=_relay, args=(reading, destination), daemon=True)
    relay.start()
    _point(numbers, writing)
    os.close(writing)
    if 2 in numbers:
        faulthandler.enable(destination)  # a crash would end the relay too
    try:
        yield
    finally:
        _point(numbers, destination)
        relay.join(_LAST_LINES_SECONDS)


def _point(numbers: tuple[int, ...], at: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    for number in numbers:
        os.dup2(at, number)


def _relay(reading: int, destination: int) -> None:
    held = b""
    while chunk := os.read(reading, 2**16):
        held += chunk
        end = len(held) if len(held) > _LONGEST_LINE else max(held.rfind(b"\n"), held.rfind(b"\r")) + 1
        _write(held[:end], destination)
        held = held[end:]
    _write(held, destination)


def _write(lines: bytes, destination: int) -> None:
    text = without_secrets(lines.decode(errors="surrogateescape"))
    # With no reader left, the workers must still be able to print.
    with suppress(OSError), open(destination, "wb", closefd=False) as log:
        log.write(text.encode(errors="surrogateescape"))
