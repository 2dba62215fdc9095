"""The requests that wait for the model, which takes one at a time."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import Request, Response

from lightning_byoc.inference.prediction.predictor import RequestError

QUEUE_LIMIT = 128
# A hang-up takes a few rounds of the event loop to cancel its request.
_HANG_UP_ROUNDS = 8
# Reading goes first only at the start of a busy spell, so that a lasting flood cannot starve the model.
_READING_FIRST_SECONDS = 2


class ModelQueue:
    def __init__(self) -> None:
        # torch already spreads one request over the cores. A thread of its own keeps /ping answering.
        self._thread = ThreadPoolExecutor(1)
        self._turn, self._length = asyncio.Lock(), 0
        self._busy_since, self._has_read = 0.0, False

    def note_reading(self) -> None:
        """A hang-up arrives behind its body, and little is read while the model's thread holds the GIL."""
        self._has_read = time.monotonic() < self._busy_since + _READING_FIRST_SECONDS

    async def run(self, request: Request, work: Callable[[], Response]) -> Response:
        """The request's body must have been read, so that all it can still receive is a hang-up."""
        if not (is_busy := self._length > 0):
            self._busy_since = time.monotonic()
        # After a burst, the queue may be full of requests whose hang-ups have not been read yet.
        for _ in range(10):
            if self._length >= QUEUE_LIMIT:
                await asyncio.sleep(0.005)
        if self._length >= QUEUE_LIMIT:
            raise RequestError(503, f"{QUEUE_LIMIT} requests are waiting for the model already. Try again.")
        # The thread would keep a cancelled request's body until its turn came, so it gets only this box.
        box = [work]
        answer = asyncio.ensure_future(self._in_turn(lambda: box.pop()(), _HANG_UP_ROUNDS if is_busy else 1))
        hang_up: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
        self._length += 1
        try:
            await asyncio.wait([answer, hang_up], return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._length -= 1
            hang_up.cancel()
            box.clear()
        if answer.cancel():
            raise RequestError(400, "the client has hung up.")
        return answer.result()

    async def _in_turn(self, work: Callable[[], Response], quiet_rounds: int) -> Response:
        async with self._turn:
            quiet = 0
            while quiet < quiet_rounds:
                self._has_read = False
                await asyncio.sleep(0)
                quiet = 0 if self._has_read else quiet + 1
            return await asyncio.wrap_future(self._thread.submit(work))
