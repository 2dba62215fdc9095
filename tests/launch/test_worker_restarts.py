"""With worker-restarts, a job outlives its workers."""

import errno
import os
import re
import signal
import socket
import time
from functools import partial

import pytest

from lightning_byoc.launch.coordinator import Coordinator, HostStatus
from lightning_byoc.launch.worker_process import WorkerProcess
from lightning_byoc.sagemaker.failure import Failure
from support import PROBE, SCRIPTS, free_port, in_archive, wait_until
from support.jobs import assert_same_result, fault
from support.warm import byoc

RANDOM = {"recipe": PROBE, "epochs": 4, "dropout": 0.2, "noise": 0.1, "optimizer": "adam", "num-workers": 1}
HEALING = RANDOM | {"checkpoint-every-steps": 3, "worker-restarts": 2, "stall-timeout": 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("action", "rank", "cause"),
    [("sigkill", 0, "killed by SIGKILL"), ("raise", 1, "asked to fail"), ("hang", 1, "is stuck")],
)
def test_new_workers_end_as_an_undisturbed_job_does(job, action, rank, cause):
    done = job(HEALING, 2, variables=fault(action, step=[5, 10], rank=rank)).succeed()
    for host in done.hosts:
        restarts = re.findall(
            rf"workers \((\d) of 2\) after step (\d+)\..*\(rank {rank}\).*{cause}", host.log
        )
        assert restarts == [("1", "5"), ("2", "10")]
    # Step 4 is saved too, before the first validation.
    assert re.findall(r"from step (\d+), so (\d+) step", done.log) == [("4", "1"), ("9", "1")]
    assert_same_result(done, job(RANDOM, 2).succeed())


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "restarts"), [([5, 5], 1), ([2, 5, 7], 2)], ids=["a bug", "too many"])
def test_the_job_fails_with_the_cause_when_restarts_cannot_help(job, steps, restarts):
    made = job(HEALING, 2, variables=fault("raise", step=steps, rank=1))
    assert made.fail().startswith("127.0.0.2 (rank 1): ValueError: the probe was asked to fail")
    assert made.hosts[0].log.count("Restarting the workers") == restarts


@pytest.mark.slow
def test_a_stop_during_a_restart_is_clean(job):
    made = job(HEALING | {"epochs": 999}, 2, variables=fault("sigkill", step=5, rank=1)).start()
    made.wait_for("Restarting the workers").hosts[1].signal(signal.SIGTERM)
    assert made.wait() == [143, 143] and not made.config["finished"]


@pytest.mark.slow
def test_a_lost_host_still_ends_the_job(job):
    made = job(HEALING, 2, variables=fault("die", step=5, rank=1)).interrupt()
    assert made.hosts[0].failure.startswith("127.0.0.2: died")


@pytest.mark.slow
def test_a_rehearsed_script_outlives_its_workers(tmp_path):
    flags = ["rehearse", "--hosts", 2, "--epochs", 3, "--worker-restarts", 2, "--checkpoint-every-steps", 2]
    faults = ["--fault", "kill-worker@5", "--fault", "kill-worker:algo-1@9"]
    # With no logger, LightningCLI refuses to find its config.yaml from the first workers.
    command = ["--", "command_line.py", "fit", "--trainer.logger", "false"]
    shown = byoc(*flags, *faults, "--output-dir", tmp_path / "a", *command, cwd=SCRIPTS).stdout
    assert "kill-worker@5: after step 5, 1 steps lost" in shown and "fresh disks" not in shown
    assert "kill-worker:algo-1@9: after step 9, 1 steps lost" in shown
    byoc(*flags, "--output-dir", tmp_path / "b", *command, cwd=SCRIPTS)
    assert len({in_archive(tmp_path / f"{run}/model.tar.gz", "model.safetensors") for run in "ab"}) == 1


def die_beside_a_lingering_loader_worker(port):
    """A killed process keeps its sockets while gigabytes are freed. This one takes as long without them."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        if not os.fork():
            os.setsid()
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(1)
            listener.close()
            os._exit(0)
        signal.pause()


@pytest.mark.slow
def test_the_port_is_free_for_new_workers_although_old_loader_workers_are_slow_to_go():
    port = free_port()
    worker = WorkerProcess(partial(die_beside_a_lingering_loader_worker, port), {}, "algo-1")
    assert "SIGKILL" in wait_until(worker.result).cause
    worker.kill_and_wait()
    with socket.socket() as probe:
        assert probe.connect_ex(("127.0.0.1", port)) == errno.ECONNREFUSED


@pytest.mark.parametrize(
    ("second", "was_raised", "outcome"), [("b", False, None), ("a", False, "failed"), ("b", True, "failed")]
)
def test_kills_of_different_workers_at_one_step_are_no_bug(second, was_raised, outcome):
    coordinator = Coordinator(("a", "b"))
    for restarts, struck in enumerate(["a", second]):
        failure = Failure(struck, "the cause", "ab".index(struck), step=5, was_raised=was_raised)
        statuses = {
            host: HostStatus(host, "job", failure=failure if host == struck else None, restarts=restarts)
            for host in "ab"
        }
        state = coordinator.decide(statuses, all_responsive=True, restarts=3)
    assert (state.outcome, state.restarts) == (outcome, 1 if outcome else 2)


def test_of_ranks_that_all_wait_on_their_gpus_the_one_behind_is_blamed(monkeypatch):
    monkeypatch.setattr("lightning_byoc.launch.coordinator.SECONDARY_SECONDS", 0)
    steps = {"a": 8, "b": 7, "c": 8}
    statuses = {
        host: HostStatus(host, "job", failure=Failure(host, "stuck", is_secondary=True, step=step))
        for host, step in steps.items()
    }
    assert Coordinator(tuple(steps)).decide(statuses, all_responsive=True).failure.host == "b"


@pytest.mark.parametrize(
    ("kind", "is_secondary"), [("ncclRemoteError", True), ("ncclUnhandledCudaError", False)]
)
def test_nccl_errors_in_this_process_are_causes(kind, is_secondary):
    error = RuntimeError(f"NCCL error in: NCCLUtils.cpp:77\n{kind}: A call failed.")
    assert Failure.from_exception(error, "a").is_secondary == is_secondary
