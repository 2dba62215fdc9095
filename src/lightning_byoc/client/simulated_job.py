"""A whole job on this machine, with the parts that SageMaker plays played here."""

import signal
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from lightning_byoc.client.checkpoint_store import CheckpointStore
from lightning_byoc.client.faults import Fault
from lightning_byoc.client.request import Request
from lightning_byoc.client.simulated_host import SimulatedHost
from lightning_byoc.contract.archives import files_under, pack
from lightning_byoc.contract.flags import unique_name
from lightning_byoc.contract.log_lines import captured, resumed_step

# What SageMaker allows between SIGTERM and SIGKILL.
_GRACE_SECONDS = 120


@dataclass
class Interruption:
    fault: Fault
    # The last step that was trained before it, and the one that the job then went on from.
    reached: int
    resumed: int | None = None

    @property
    def steps_lost(self) -> int:
        return max(0, self.reached - (self.resumed or 0))


@dataclass
class Result:
    status: int = 0
    failure: str = ""
    # The last value of each metric, as the regexes captured it.
    metrics: dict[str, float] = field(default_factory=dict)
    interruptions: list[Interruption] = field(default_factory=list)


class Interrupts:
    """Counts Ctrl-Cs: the first stops a job cleanly, and the second kills it."""

    def __init__(self) -> None:
        self.count = 0
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, self._note)

    def _note(self, *_: object) -> None:
        self.count += 1


class Rehearsal:
    def __init__(
        self,
        request: Request,
        output_dir: Path,
        say: Callable[[str], None],
        interrupts: Interrupts,
        checkpoint_dir: Path | None = None,
    ) -> None:
        self._request, self._output_dir, self._say, self._interrupts = request, output_dir, say, interrupts
        self._name = f"rehearsal-{unique_name()}"
        self.store = CheckpointStore(checkpoint_dir or output_dir / "checkpoints" / self._name, say)
        self._result = Result()
        self._resumed: int | None = None
        self._printing = threading.Lock()

    def run(self, faults: Sequence[Fault] = (), variables: Mapping[str, str] | None = None) -> Result:
        self._output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="byoc-source-") as scratch:
            folders = dict(self._request.channels) | self._request.pack_source(Path(scratch, "source"))
            channels = {name: files_under(Path(folder)) for name, folder in folders.items()}
            for fault in (*faults, None):
                if not self._attempt(channels, fault, variables or {}):
                    break
                self._say("Restarting the job on fresh disks, with only its checkpoints.")
        return self._result

    def _attempt(
        self, channels: Mapping[str, Mapping[str, Path]], fault: Fault | None, variables: Mapping[str, str]
    ) -> bool:
        """Return whether the job should be started again."""
        self._resumed, port, started = None, _free_port(), []
        with tempfile.TemporaryDirectory(prefix="byoc-rehearsal-") as disks:
            hosts = [
                SimulatedHost(name, Path(disks, name), self._request) for name in self._request.host_names
            ]
            for host in hosts:
                host.lay_out(channels)
                self.store.download(host)
            with self.store.syncing(hosts):
                try:
                    for host in hosts:
                        host.start(self._name, port, variables, self._emit)
                        started.append(host)
                    struck = self._watch(hosts, fault)
                finally:
                    statuses = [host.finish() for host in started]
            for earlier in self._result.interruptions:
                if earlier.resumed is None:
                    earlier.resumed = self._resumed or (0 if _step(hosts) else None)
            if fault and struck and any(statuses) and not self._interrupts.count:
                self._result.interruptions.append(Interruption(fault, _step(hosts)))
                return True
            self._collect(hosts, statuses)
        return False

    def _watch(self, hosts: list[SimulatedHost], fault: Fault | None) -> bool:
        """Return whether the fault struck."""
        began, deadline, struck = time.monotonic(), None, False
        while self._interrupts.count < 2 and any(host.is_running for host in hosts):
            time.sleep(0.01 if fault else 0.05)
            if fault and not (struck or deadline) and fault.is_due(_step(hosts), time.monotonic() - began):
                self._say(f"Fault {fault.text} strikes {', '.join(fault.hosts)}.")
                fault.strike(hosts)
                struck = True
            failed = any(host.process.poll() and not host.lost for host in hosts)
            if deadline is None and (self._interrupts.count or failed):
                deadline = time.monotonic() + _GRACE_SECONDS
                for host in hosts:
                    host.process.terminate()
            if deadline and time.monotonic() > deadline:
                break
        return struck

    def _emit(self, host: str, line: str) -> None:
        with self._printing:
            self._result.metrics |= captured(line)
            self._resumed = resumed_step(line) or self._resumed
            self._say(f"[{host}] {line}")

    def _collect(self, hosts: list[SimulatedHost], statuses: list[int]) -> None:
        for archive, place in (("model.tar.gz", "model"), ("output.tar.gz", "output/data")):
            merged: dict[str, Path] = {}
            for host in hosts:
                files = files_under(host.root / place)
                for name in sorted(files.keys() & merged.keys()):
                    self._say(
                        f"Warning: more than one host wrote {place}/{name}. SageMaker would keep only one."
                    )
                merged |= files
            pack(merged, self._output_dir / archive)
        reasons = [host.failure for host in hosts if host.failure]
        if any(statuses):
            stopped = not reasons and (self._interrupts.count or set(statuses) <= {0, 143})
            self._result.status = 143 if stopped else 1
            self._result.failure = (
                "" if stopped else next(iter(reasons), f"the hosts exited with {statuses}.")
            )
        (self._output_dir / "failure").unlink(missing_ok=True)
        if self._result.failure:
            (self._output_dir / "failure").write_text(self._result.failure, encoding="utf-8")


def _step(hosts: list[SimulatedHost]) -> int:
    return max(host.step for host in hosts)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
