"""The link between hosts: a star, with the first host at its centre.

It needs no torch, so hosts can tell each other of a failure from their first second. It borrows
MASTER_PORT until every host has joined, and then leaves that port to torch.distributed.
"""

import socket
import threading
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import replace

from lightning_byoc.launch.admission import JOB_STATE, STATUS, Admission, Guest
from lightning_byoc.launch.coordinator import Coordinator, HostStatus, JobState
from lightning_byoc.launch.json_socket import HEARTBEAT_SECONDS, JsonSocket
from lightning_byoc.launch.variables import looking_up_names
from lightning_byoc.report.record import HostUsage
from lightning_byoc.sagemaker.cluster import Cluster
from lightning_byoc.sagemaker.failure import Failure
from lightning_byoc.sagemaker.settings import Settings

_RETRY_SECONDS = 1
# How long a host that is about to exit waits for a chance to tell the others why.
_FAREWELL_SECONDS = 5


class PeerConnection(ABC):
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.unresolved = set(cluster.hosts)
        self.addresses: dict[str, list[str]] = {}
        # This host's address on the network that reaches its peers.
        self.local_address = "127.0.0.1"
        # Where the other hosts' time has gone. Only the first host hears that.
        self.usage: list[HostUsage] = []
        self._created_at = time.monotonic()
        self._leaving_since: float | None = None
        threading.Thread(target=self._resolve_names, daemon=True).start()

    @abstractmethod
    def exchange(self, status: HostStatus, settings: Settings) -> JobState:
        """Pass on this host's status and return the job's, without blocking."""

    def _resolve_names(self) -> None:
        """Names may not resolve at first, and one look-up can block for seconds: hence a thread."""
        while self.unresolved:
            for host in sorted(self.unresolved):
                with suppress(OSError, UnicodeError), looking_up_names():
                    self.addresses[host] = socket.gethostbyname_ex(self.cluster.address(host))[2]
                    self.unresolved = self.unresolved - {host}
            time.sleep(0.5)

    def _never_joined(self, missing: list[str], settings: Settings) -> Failure | None:
        if not missing or time.monotonic() - self._created_at < settings.join_timeout:
            return None
        cause = f"did not join within {settings.join_timeout:g} s (join-timeout)."
        if missing[0] in self.unresolved:
            cause += f" Its name does not resolve on {self.cluster.current_host}."
        if missing[1:]:
            cause += f" Nor did {', '.join(missing[1:])}."
        return Failure(missing[0], cause, host_is_lost=True)

    def _farewell_is_over(self) -> bool:
        self._leaving_since = self._leaving_since or time.monotonic()
        return time.monotonic() - self._leaving_since > _FAREWELL_SECONDS


class FirstHost(PeerConnection):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._coordinator = Coordinator(cluster.hosts)
        self._connections: dict[str, Guest] = {}
        self._admission: Admission | None = None
        self._is_admitting = len(cluster.hosts) > 1

    def exchange(self, status: HostStatus, settings: Settings) -> JobState:
        self._admit()
        statuses = {status.host: status}
        for host, connection in self._connections.items():
            connection.receive()
            assert connection.latest
            statuses[host] = last = connection.latest
            has_said_why = last.failure and not last.failure.is_secondary and not settings.worker_restarts
            if (problem := connection.problem(settings.peer_timeout)) and not has_said_why:
                statuses[host] = replace(last, failure=Failure(host, problem, host_is_lost=True))
        self.usage = [it.usage for host, it in statuses.items() if it.usage and host != status.host]
        missing = [host for host in self.cluster.hosts if host not in statuses]
        absence = self._never_joined(missing or sorted(self.unresolved), settings)
        if absence and self._admission and self._admission.refusals:
            absence = replace(absence, cause=f"{absence.cause} Note that {self._admission.refusals[-1]}")
        statuses[status.host] = replace(status, failure=status.failure or absence)
        responsive = all(it.silent_seconds < 4 * HEARTBEAT_SECONDS for it in self._connections.values())
        state = self._coordinator.decide(statuses, responsive, settings.worker_restarts)
        for connection in self._connections.values():
            connection.send(state)
        if state.outcome and missing and not absence and not self._farewell_is_over():
            return JobState()
        return state

    def _admit(self) -> None:
        cluster = self.cluster
        if not self._is_admitting or cluster.current_host in self.unresolved:
            return
        if not self._admission:
            with looking_up_names():
                self._admission = Admission(cluster)
        self._admission.admit(self._connections, self.addresses)
        if len(self._connections) == len(cluster.hosts) - 1:
            self._admission.close()
            self._is_admitting = False
            self.local_address = next(iter(self._connections.values())).local_address


class OtherHost(PeerConnection):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._connection: JsonSocket[JobState, HostStatus] | None = None
        threading.Thread(target=self._connect, daemon=True).start()

    def exchange(self, status: HostStatus, settings: Settings) -> JobState:
        first, connection, state = self.cluster.hosts[0], self._connection, None
        if connection:
            connection.send(status)
            connection.receive()
            state = connection.latest
            # It was turned away, perhaps by another job's first host, and its own may still come.
            if connection.closed and not state:
                connection.socket.close()
                connection = self._connection = None
                threading.Thread(target=self._connect, args=(_RETRY_SECONDS,), daemon=True).start()
        if state and state.outcome:
            return state
        own = status.failure if status.failure and not status.failure.is_secondary else None
        if connection and (problem := connection.problem(settings.peer_timeout)):
            return JobState.failed(own or Failure(first, problem, host_is_lost=True))
        if connection and not own:
            self._leaving_since = None  # a restart of the workers has healed it
        if own and self._farewell_is_over():
            return JobState.failed(own)
        if not connection and status.stopping and self._farewell_is_over():
            return JobState(stopping=True, outcome="stopped")
        if absence := self._never_joined(sorted(self.unresolved) if connection else [first], settings):
            if not connection:
                return JobState.failed(own or absence)
            connection.send(replace(status, failure=own or absence))
        return state or JobState()

    def _connect(self, delay: float = 0) -> None:
        time.sleep(delay)
        first = (self.cluster.address(self.cluster.hosts[0]), self.cluster.port)
        while not self._connection:
            try:
                with looking_up_names():
                    connection = JsonSocket(socket.create_connection(first, timeout=5), JOB_STATE, STATUS)
            except (OSError, UnicodeError):
                time.sleep(0.1)
            else:
                self.local_address, self._connection = connection.local_address, connection


def connect_to_peers(cluster: Cluster) -> PeerConnection:
    return FirstHost(cluster) if cluster.current_host == cluster.hosts[0] else OtherHost(cluster)
