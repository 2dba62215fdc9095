"""One connection between two supervisors: lines of JSON that never block, and double as heartbeats."""

import socket
import time
from contextlib import suppress
from typing import Generic, TypeVar

from pydantic import TypeAdapter, ValidationError

HEARTBEAT_SECONDS = 0.5
_LINE_LIMIT, _MOST_READS = 2**20, 64

Incoming = TypeVar("Incoming")
Outgoing = TypeVar("Outgoing")


class JsonSocket(Generic[Incoming, Outgoing]):
    def __init__(
        self, connection: socket.socket, incoming: TypeAdapter[Incoming], outgoing: TypeAdapter[Outgoing]
    ) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.local_address: str = connection.getsockname()[0]
        self.latest: Incoming | None = None
        self.closed = False
        self.silent_seconds = 0.0
        self._incoming, self._outgoing = incoming, outgoing
        self._received = self._unsent = b""
        self._last_sent: Outgoing | None = None
        self._sent_at = self._listened_at = time.monotonic()

    def receive(self) -> None:
        now = time.monotonic()
        # Time in which this host was itself frozen, or asleep, is not the other side's silence.
        self.silent_seconds += min(now - self._listened_at, 1)
        self._listened_at = now
        try:
            # A sender that never pauses must not keep this host from its other work.
            for _ in range(0 if self.closed else _MOST_READS):
                chunk = self.socket.recv(65536)
                *lines, self._received = (self._received + chunk).split(b"\n")
                if lines:
                    self.latest = self._incoming.validate_json(lines[-1])
                    self.silent_seconds = 0
                self.closed = not chunk or len(self._received) > _LINE_LIMIT
                if self.closed:
                    break
        except BlockingIOError:
            pass
        except (OSError, ValidationError):
            self.closed = True

    def send(self, message: Outgoing) -> None:
        due = not self._unsent and time.monotonic() - self._sent_at >= HEARTBEAT_SECONDS
        if due or message != self._last_sent:
            self._unsent += self._outgoing.dump_json(message) + b"\n"
            self._last_sent, self._sent_at = message, time.monotonic()
        # A dead connection shows in `receive`, after the last words that it carried.
        with suppress(OSError):
            self._unsent = self._unsent[self.socket.send(self._unsent) :] if self._unsent else b""

    def problem(self, peer_timeout: float) -> str | None:
        if self.closed:
            return "died: its connection closed with no word of why. The instance or container is gone."
        # Two heartbeats early, so that the host is named within the time-out.
        if self.silent_seconds > max(peer_timeout - 2 * HEARTBEAT_SECONDS, 3 * HEARTBEAT_SECONDS):
            return f"has not answered for {peer_timeout:g} s (peer-timeout). It is frozen or cut off."
        return None
