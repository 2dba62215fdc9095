"""The memory of each host of a large job, and how quickly a job heals after its workers are killed."""

import itertools
import random
import re
import shutil
import time
from contextlib import redirect_stdout, suppress
from functools import partial
from io import StringIO

import psutil
from harness import CONTENDERS, Bench

from support import SAMPLE, wait_until
from support.jobs import Job, assert_same_result

# The weights, their gradients and Adam's two moments.
STATE_MB = 16 * 24 * 2048 * 2049 / 1e6
_NUMBERS = itertools.count()
_MINUTES = 5


def _job(bench: Bench, *arguments: object, **keywords: object) -> Job:
    return Job(bench.scratch / f"large-{next(_NUMBERS)}", *arguments, **keywords, cold=True)


def _peak_mb(job: Job) -> float:
    """The most that any host's processes held at once, with shared pages counted once."""
    peak = 0
    job.start()
    while any(host.status is None for host in job.hosts):
        for host in job.hosts:
            with suppress(psutil.Error):
                entry = psutil.Process(host.process.pid)
                peak = max(peak, sum(it.memory_full_info().pss for it in (entry, *entry.children(True))))
        time.sleep(0.05)
    assert not any(host.status for host in job.hosts), job.log
    return peak / 1e6


def host_memory(bench: Bench) -> None:
    def peaks(strategy: str, hosts: int) -> dict[str, float]:
        asked = {"recipe": CONTENDERS / "sharded_model.py", "strategy": strategy, "partitions": hosts}
        asked |= {"checkpoint-every-steps": 2, "samples": 12 * hosts, "epochs": 2}
        idle = _peak_mb(_job(bench, asked | {"width": 8}, hosts))
        first = _peak_mb(job := _job(bench, asked, hosts))
        again = job.restarted(partial(_job, bench), hyperparameters=asked | {"epochs": 4})
        resumed = _peak_mb(again)
        for done in (job, again):
            shutil.rmtree(done.hosts[0].root.parent)
        return {
            "idle, MB": idle,
            "first run, % of state": 100 * (first - idle) / STATE_MB,
            "resumed, % of state": 100 * (resumed - idle) / STATE_MB,
        }

    shapes = {"fsdp on 4 hosts": ("fsdp", 4), "ddp on 2 hosts": ("ddp", 2), "pipeline on 4": ("pipeline", 4)}
    for name, shape in shapes.items():
        bench.compare(
            f"The highest host's peak above an idle job's. The state is {STATE_MB:.0f} MB",
            {name: partial(peaks, *shape)},
        )


def healing(bench: Bench) -> None:
    """A job of about five minutes runs undisturbed, and then with one kill in each minute."""
    asked = {"worker-restarts": 99, "checkpoint-every-seconds": 10}
    probe = _watch(_job(bench, asked | {"epochs": 20}, 2, {"train": SAMPLE}), 20, [])
    epochs = asked["epochs"] = int(20 * 60 * _MINUTES / probe["seconds"])
    # A kill exactly every minute would always fall on the same moment between two checkpoints.
    moments, undisturbed = random.Random(0), []

    def calm() -> dict[str, float]:
        undisturbed.append(_job(bench, asked, 2, {"train": SAMPLE}))
        return _watch(undisturbed[-1], epochs, [])

    def killed() -> dict[str, float]:
        job = _job(bench, asked, 2, {"train": SAMPLE})
        kills = [60 * minute + moments.uniform(15, 45) for minute in range(10 * _MINUTES)]
        figures = _watch(job, epochs, kills)
        assert_same_result(job, undisturbed[-1])
        return figures

    bench.compare("The autoencoder on 2 hosts", {"undisturbed": calm, "a kill every minute": killed})


def _watch(job: Job, epochs: int, kills: list[float]) -> dict[str, float]:
    """From the first epoch's end. Epochs are short, and a kill wastes the time until a new one ends."""
    job.start().wait_for("epoch=1 ")
    began = advanced = time.perf_counter()
    furthest, is_behind, wasted, recoveries = 1, False, 0.0, []
    while job.hosts[0].status is None:
        time.sleep(0.1)
        now, ended = time.perf_counter(), re.findall(r"epoch=(\d+) ", job.hosts[0].log[-2000:])
        if (epoch := max(map(int, ended), default=0)) > furthest:
            wasted += now - advanced if is_behind else 0
            furthest, advanced, is_behind = epoch, now, False
        elif kills and now - began > kills[0] and furthest < epochs - 2:
            recoveries.append(_kill_a_worker(job))
            kills, is_behind = kills[1:], True
    seconds = time.perf_counter() - began
    with redirect_stdout(StringIO()):
        assert job.wait() == [0, 0]
    return {
        "seconds": seconds,
        "kills a minute": 60 * len(recoveries) / seconds,
        "slowest recovery, s": max(recoveries, default=0),
        "useful, % of wall time": 100 * (1 - wasted / seconds),
    }


def _kill_a_worker(job: Job) -> float:
    """The seconds until the new workers begin their first step."""
    line = "The new workers go on"
    before, began = job.log.count(line), time.perf_counter()
    job.hosts[1].workers()[0].kill()
    wait_until(lambda: job.log.count(line) > before)
    return time.perf_counter() - began
