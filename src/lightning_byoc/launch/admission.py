"""The first host's listener, which lets in the other hosts of its job and turns everyone else away."""

import hmac
import time
from collections.abc import Mapping
from contextlib import suppress

from pydantic import TypeAdapter

from lightning_byoc.launch.coordinator import HostStatus, JobState
from lightning_byoc.launch.json_socket import JsonSocket
from lightning_byoc.sagemaker.addresses import is_loopback, listen
from lightning_byoc.sagemaker.cluster import Cluster
from lightning_byoc.sagemaker.log_lines import say

STATUS, JOB_STATE = TypeAdapter(HostStatus), TypeAdapter(JobState)
Guest = JsonSocket[HostStatus, JobState]
# A host greets at once, and tries again if it is turned away.
_GREETING_SECONDS, _MOST_WAITING, _MOST_LOGGED = 10, 512, 100


class Admission:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._listener = cluster, listen(cluster, cluster.address(cluster.current_host))
        self._listener.setblocking(False)
        self._waiting: list[tuple[Guest, str, float]] = []
        self.refusals: list[str] = []

    def admit(self, joined: dict[str, Guest], addresses: Mapping[str, list[str]]) -> None:
        """Add the hosts that have greeted to `joined`. `addresses` holds the names that have resolved."""
        with suppress(OSError):
            while len(self._waiting) < 2 * _MOST_WAITING:
                connection, (address, _) = self._listener.accept()
                self._waiting.append((JsonSocket(connection, STATUS, JOB_STATE), address, time.monotonic()))
        waiting, self._waiting = self._waiting, []
        for place, (guest, address, since) in enumerate(waiting):
            guest.receive()
            status = guest.latest
            has_time = time.monotonic() - since < _GREETING_SECONDS and len(waiting) - place <= _MOST_WAITING
            is_unresolved = status and status.host in self._cluster.hosts and status.host not in addresses
            if (not status or is_unresolved) and has_time and not guest.closed:
                self._waiting.append((guest, address, since))
            elif reason := self._objection(status, address, joined, addresses):
                self._turn_away(guest, address, reason)
            elif status:
                joined[status.host] = guest

    def close(self) -> None:
        self._listener.close()
        for guest, address, _ in self._waiting:
            self._turn_away(guest, address, "every host has joined")

    def _objection(
        self,
        status: HostStatus | None,
        address: str,
        joined: Mapping[str, Guest],
        addresses: Mapping[str, list[str]],
    ) -> str | None:
        cluster = self._cluster
        if not status:
            return "it did not greet as a host does"
        name = repr(status.host[:80])
        if status.host not in cluster.hosts:
            return f"{name} is not a host of this job"
        if not hmac.compare_digest(status.job_id.encode(), cluster.job_id.encode()):
            return (
                f"it calls itself {name}, but its job has another name, other hosts or other hyperparameters"
            )
        if status.host in joined or status.host == cluster.current_host:
            return f"two hosts have the name {name} as current_host in resourceconfig.json"
        expected = addresses.get(status.host, [])
        if address not in expected and not (is_loopback(address) and any(map(is_loopback, expected))):
            return f"it calls itself {name}, but that name resolves to {expected}"
        return None

    def _turn_away(self, guest: Guest, address: str, reason: str) -> None:
        guest.socket.close()
        refusal = f"a connection from {address} was turned away, because {reason}."
        if refusal not in self.refusals and len(self.refusals) < _MOST_LOGGED:
            self.refusals.append(refusal)
            say(f"Warning: {refusal}")
