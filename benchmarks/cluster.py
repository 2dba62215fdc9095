"""What happens between hosts: feeding, failing and stopping."""

import itertools
import signal
import socket
import threading
import time
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from typing import Any

from harness import CONTENDERS, NO_GPU, REHEARSE, Bench, launch

from support import PROBE, SAMPLE
from support.jobs import Job, fault

BATCH_BYTES = 16_000_000


def feeding(bench: Bench) -> None:
    def second_epoch(hosts: int, workers: int, *flags: Any) -> tuple[float, float]:
        """Batches a second, and the share of the time spent waiting."""
        groups = ["--group", f"data={hosts}", "--group", "gpu=1", "--data-group", "data"] if hosts else []
        recipe = ["--recipe", CONTENDERS / "slow_data.py", "--epochs", 2, "--data-workers", workers]
        log = launch(*REHEARSE, *recipe, *groups, *flags)
        return log.values("samples_per_second")[-1] / 100, log.values("data_wait")[-1]

    def fed(hosts: int, workers: int) -> dict[str, float]:
        figures = second_epoch(hosts, workers, "--step-seconds", 0.04, "--load-seconds", 0.16)
        return dict(zip(("steps/s", "data_wait"), figures, strict=True))

    shapes = {"no data host": (0, 1), "2 data hosts x 1 core": (2, 1), "3 data hosts x 2 cores": (3, 2)}
    bench.compare("A batch takes four steps' time", {name: partial(fed, *it) for name, it in shapes.items()})
    bench.compare(
        "Batches of 16 MB over loopback",
        {
            "raw socket": _raw_socket,
            "data host": lambda: {
                "MB/s": second_epoch(1, 1, "--batch-bytes", BATCH_BYTES)[0] * BATCH_BYTES / 1e6
            },
        },
    )


def _raw_socket() -> dict[str, float]:
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
    ):
        receiver, batch, buffer = server.accept()[0], bytes(BATCH_BYTES), bytearray(BATCH_BYTES)
        threading.Thread(target=lambda: [sender.sendall(batch) for _ in range(100)]).start()
        began = time.perf_counter()
        for _ in range(100):
            receiver.recv_into(buffer, BATCH_BYTES, socket.MSG_WAITALL)
        return {"MB/s": 100 * BATCH_BYTES / 1e6 / (time.perf_counter() - began)}


def scale(bench: Bench) -> None:
    def rehearse(hosts: int) -> dict[str, float]:
        flags = ["--hosts", hosts, "--recipe", PROBE, "--samples", 1000]
        log = launch(*REHEARSE, *flags, variables=NO_GPU | fault("raise", step=1, rank=hosts - 1), status=1)
        raised, named = log.times("Traceback")[0], log.times("Job failed.*asked to fail")
        assert len(named) == hosts
        imported = log.times("Training on")[0]
        return {
            "first step, s": raised,
            "of that after imports, s": raised - imported,
            "all name a failure, s": named[-1] - raised,
        }

    bench.compare("Rehearsed hosts", {f"{hosts} hosts": partial(rehearse, hosts) for hosts in (2, 4, 8, 16)})


def faults(bench: Bench) -> None:
    numbers = itertools.count()

    def seconds(strike: Any, status: int) -> dict[str, float]:
        folder = bench.scratch / f"fault-{next(numbers)}"
        job = Job(folder, {"epochs": 9999, "peer-timeout": 10}, 3, {"train": SAMPLE}, cold=True).start()
        try:
            job.wait_for("epoch=2")
            began = time.perf_counter()
            strike(job.hosts[0])
            with redirect_stdout(StringIO()):
                assert job.wait(job.hosts if status == 143 else job.hosts[1:])[-2:] == [status] * 2
            return {"seconds": time.perf_counter() - began}
        finally:
            job.kill()

    strikes = {
        "SIGTERM: saved and exported": (lambda host: host.signal(signal.SIGTERM), 143),
        "killed: named": (lambda host: host.signal_everything(signal.SIGKILL), 1),
        "frozen: named": (lambda host: host.signal_everything(signal.SIGSTOP), 1),
    }
    bench.compare(
        "From a fault on the first of 3 hosts until the others exit, with peer-timeout 10",
        {name: partial(seconds, *strike) for name, strike in strikes.items()},
    )
