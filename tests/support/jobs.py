"""Real jobs: one entry process per host, each with an /opt/ml tree and a loopback address of its own.

The hosts are forked from a process that has imported Lightning. `cold=True` runs `python train.py` instead.
"""

import csv
import json
import os
import shutil
import signal
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from support import RECIPES, REPOSITORY, SCRIPTS, environment, free_port, stacks_of, wait_until
from support.warm import WARM, enter, start


class Host:
    def __init__(self, name, root):
        self.name, self.root, self.process = name, root, None

    def write_config(self, name, content):
        (self.root / "input/config").mkdir(parents=True, exist_ok=True)
        (self.root / f"input/config/{name}.json").write_text(json.dumps(content))

    def start(self, variables, cold):
        (self.root / "log").touch()
        self.process = WARM.Process(target=_run_host, args=(self.root, variables, cold))
        start(self.process)

    @property
    def status(self):
        return self.process.exitcode

    @property
    def log(self):
        return (self.root / "log").read_bytes().decode(errors="replace")

    @property
    def failure(self):
        return (self.root / "output/failure").read_text()

    @property
    def checkpoints(self):
        return self.root / "checkpoints"

    @property
    def has_children(self):
        return bool(psutil.Process(self.process.pid).children())

    def workers(self):
        """Each leads a process group of its own."""
        family = psutil.Process(self.process.pid).children(recursive=True)
        return [it for it in family if it.status() != psutil.STATUS_ZOMBIE and os.getpgid(it.pid) == it.pid]

    def signal(self, number):
        """To the entry process alone, as SageMaker sends SIGTERM."""
        os.kill(self.process.pid, number)

    def signal_everything(self, number):
        """To every process, as when the instance dies or freezes."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def processes(self):
        with suppress(psutil.NoSuchProcess):
            if self.process and self.status is None:
                return [entry := psutil.Process(self.process.pid), *entry.children(recursive=True)]
        return []


class Job:
    """A channel is one folder, or a list with a folder for each host, which makes it ShardedByS3Key.

    `hosts` is a count, or each host's instance group. The group "data" is never the one that trains.
    """

    def __init__(self, folder, hyperparameters, hosts=1, channels=None, variables=None, cold=False):
        members = ["homogeneousCluster"] * hosts if isinstance(hosts, int) else hosts
        names = [f"127.0.0.{number + 1}" for number in range(len(members))]
        groups = [
            {
                "instance_group_name": group,
                "instance_type": f"ml.{group}",
                "hosts": [name for name, its in zip(names, members, strict=True) if its == group][::-1],
            }
            for group in dict.fromkeys(members)
        ]
        self.hosts = [Host(name, folder / name) for name in names]
        first = next(
            (host for host, its in zip(self.hosts, members, strict=True) if its != "data"), self.hosts[0]
        )
        self.model_dir, self.data_dir = first.root / "model", first.root / "output/data"
        self.variables = {"MASTER_PORT": str(free_port()), "OMP_NUM_THREADS": "1"}
        self.variables |= variables or {}
        self._cold = cold
        self._description = {"hyperparameters": hyperparameters, "hosts": hosts, "channels": channels}
        for number, host in enumerate(self.hosts):
            host.write_config(
                "resourceconfig", {"current_host": host.name, "hosts": names, "instance_groups": groups}
            )
            host.write_config("hyperparameters", {key: str(value) for key, value in hyperparameters.items()})
            (host.root / "input/data").mkdir()
            host.checkpoints.mkdir()
            configs = {}
            for name, source in (channels or {}).items():
                sharded = isinstance(source, list)
                (host.root / "input/data" / name).symlink_to(source[number] if sharded else source)
                configs[name] = {"S3DistributionType": "ShardedByS3Key" if sharded else "FullyReplicated"}
            host.write_config("inputdataconfig", configs)

    def start(self, hosts=None):
        for host in hosts or self.hosts:
            host.start(environment(self.variables), self._cold)
        return self

    def wait(self, hosts=None):
        """The exit statuses."""
        hosts = hosts or [host for host in self.hosts if host.process]
        self._wait_until(lambda: all(host.status is not None for host in hosts))
        print(self.log)  # pytest shows it when the test fails
        return [host.status for host in hosts]

    def run_until(self, condition):
        """Fails with the log as soon as a host exits first."""
        self._wait_until(lambda: condition() or any(status is not None for status in self._statuses))
        assert condition(), f"the job ended first, with {self._statuses}:\n{self.log}"
        return self

    def _wait_until(self, condition):
        try:
            wait_until(condition)
        except AssertionError as error:
            summary = f"{error}, with exit statuses {self._statuses}"
            stacks = stacks_of([process for host in self.hosts for process in host.processes()])
            raise AssertionError(f"{summary}\n{self.log}\n{stacks}") from None

    @property
    def _statuses(self):
        return [host.status for host in self.hosts if host.process]

    def wait_for(self, text):
        return self.run_until(lambda: text in self.log)

    def interrupt(self):
        """Run until the fault stops the job or kills a host. Any other ending is a failed test."""
        statuses = self.start().wait()
        assert set(statuses) == {143} or (-signal.SIGKILL in statuses and 0 not in statuses)
        return self

    def succeed(self):
        assert self.start().wait() == [0] * len(self.hosts)
        return self

    def fail(self):
        """The failure reason, which every host must agree on."""
        assert self.start().wait() == [1] * len(self.hosts)
        (reason,) = {host.failure for host in self.hosts}
        return reason

    def restarted(self, job, **changes):
        """The next attempt: fresh disks, each with all that any host had in its checkpoint folder."""
        again = job(**self._description | changes)
        unsynced = shutil.ignore_patterns("*.sagemaker-ignore")
        for old in self.hosts:
            for new in again.hosts:
                shutil.copytree(old.checkpoints, new.checkpoints, dirs_exist_ok=True, ignore=unsynced)
        return again

    def seen(self, split):
        """The samples that the probe recipe was given, as (epoch, step, rank, sample)."""
        lines = [
            line
            for host in self.hosts
            for file in host.root.glob(f"seen-{split}-*")
            for line in file.read_text().splitlines()
        ]
        return sorted(tuple(map(int, line.split())) for line in lines)

    def kill(self):
        for host in self.hosts:
            host.signal_everything(signal.SIGKILL)

    @property
    def log(self):
        return "".join(host.log for host in self.hosts if host.process)

    @property
    def warnings(self):
        """The container's own."""
        return [line for line in self.log.splitlines() if line.startswith("Warning: ")]

    @property
    def config(self):
        return json.loads((self.model_dir / "config.json").read_text())

    @property
    def predictions(self):
        files = [host.root / f"output/data/predictions-{host.name}.jsonl" for host in self.hosts]
        return [json.loads(line) for file in files for line in file.read_text().splitlines()]

    @property
    def weights(self):
        from safetensors.numpy import load_file

        return load_file(self.model_dir / "model.safetensors")

    @property
    def metrics(self):
        with (self.data_dir / "metrics.csv").open() as file:
            return [{name: float(text) for name, text in row.items() if text} for row in csv.DictReader(file)]


def fault(action, hook="train_batch_start", step=0, rank=0):
    """Variables that make the probe recipe do something to itself, at this step or at each of a list."""
    return {"FAULT": json.dumps({"action": action, "hook": hook, "step": step, "rank": rank})}


def case(model, data="Data", **hyperparameters):
    """The hyperparameters for two classes of recipes/training_cases.py."""
    return {
        "recipe": RECIPES / "training_cases.py",
        "model-class": model,
        "data-class": data,
    } | hyperparameters


def script(command, **hyperparameters):
    """The hyperparameters for a command that runs in the folder tests/scripts."""
    return {"lightning-command": command, "sagemaker_submit_directory": SCRIPTS} | hyperparameters


def listing(folder, *shards):
    """A sharded channel for the probe recipe. A shard of None has no file."""
    folders = [folder / str(number) for number in range(len(shards))]
    for shard, samples in zip(folders, shards, strict=True):
        shard.mkdir(parents=True)
        if samples is not None:
            (shard / "part.txt").write_text(" ".join(map(str, samples)))
    return folders


def assert_close(job, reference):
    assert job.weights.keys() == reference.weights.keys()
    for name, weights in reference.weights.items():
        np.testing.assert_allclose(job.weights[name], weights, atol=1e-5, rtol=0)
    assert job.metrics == [pytest.approx(row, abs=1e-5) for row in reference.metrics]


def assert_same_result(job, reference):
    weights, expected = job.weights, reference.weights
    assert weights.keys() == expected.keys()
    assert [name for name in expected if weights[name].tobytes() != expected[name].tobytes()] == []
    assert (job.data_dir / "metrics.csv").read_text() == (reference.data_dir / "metrics.csv").read_text()
    assert job.config == reference.config


def _run_host(root, variables, cold):
    enter(variables | {"SAGEMAKER_BASE_DIR": str(root)}, root, root / "log", root / "log")
    if cold:
        os.execv(sys.executable, [sys.executable, REPOSITORY / "train.py", "train"])

    from lightning_byoc.train import train

    sys.exit(train([]))
