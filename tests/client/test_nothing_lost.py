"""A rehearsal keeps earlier results, survives a full disk, and leaves nothing behind."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from lightning_byoc.client.results import collect_results
from lightning_byoc.sagemaker.failure import JobError
from support import BYOC, PROBE, REPOSITORY, free_port, in_archive, wait_until
from support.jobs import fault
from support.server import Endpoint
from support.warm import byoc, start_byoc


def host_with(root, **files):
    for name, text in files.items():
        folder = root / ("model" if name == "weights" else "output/data")
        folder.mkdir(parents=True)
        (folder / name).write_text(text)
    return [root]


def test_only_a_finished_job_with_a_model_replaces_the_earlier_one(tmp_path):
    def collect(name, finished, **files):
        collect_results(host_with(tmp_path / name, **files), tmp_path, finished, print)
        return in_archive(tmp_path / "model.tar.gz", "weights")

    assert collect("trained", True, weights="first") == b"first"
    assert collect("typo", False) == b"first"
    assert collect("tested", True, metrics="1") == b"first"
    assert collect("stopped", False, weights="half") == b"first"
    assert in_archive(tmp_path / "unfinished/model.tar.gz", "weights") == b"half"
    assert collect("again", True, weights="second") == b"second"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_model_that_does_not_fit_on_the_output_disk_is_kept_where_the_error_says(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "model.tar.gz").write_text("earlier")
    (tmp_path / "model.tar.gz.partial").symlink_to("/dev/full")
    with pytest.raises(JobError, match="No space left") as error:
        collect_results(host_with(tmp_path / "algo-1", weights="new"), tmp_path, True, print)
    assert Path(str(error.value).rpartition(" ")[2], "algo-1-model/weights").read_text() == "new"
    assert (tmp_path / "model.tar.gz").read_text() == "earlier"


@pytest.mark.slow
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_checkpoint_disk_is_named_at_once_and_the_job_ends_well(tmp_path):
    (tmp_path / "checkpoint-000001-step-7.ckpt.sagemaker-ignore").symlink_to("/dev/full")
    flags = ["--recipe", PROBE, "--epochs", 60, "--checkpoint-every-steps", 7, "--checkpoint-dir", tmp_path]
    shown = byoc(
        "rehearse", *flags, "--output-dir", tmp_path / "out", variables=fault("pause", step=8)
    ).stdout
    assert shown.index("No space left on device") < shown.index("epoch=2 ")


@pytest.mark.slow
def test_after_kill_9_no_process_and_no_file_is_left_and_all_listened_on_loopback(tmp_path):
    scratch = Path(tempfile.mkdtemp())  # tmp_path is too long to hold a socket
    command = [*BYOC, "rehearse", "--hosts", "2", "--recipe", PROBE, "--output-dir", tmp_path / "out"]
    variables = os.environ | fault("wait", step=1) | {"TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as rehearsal:
        assert any("The probe is waiting" in line for line in rehearsal.stdout)
        family = psutil.Process(rehearsal.pid).children(recursive=True)
        listening = [it.laddr.ip for one in family for it in one.net_connections() if it.status == "LISTEN"]
        rehearsal.kill()
    assert set(listening) == {"127.0.0.1"}
    wait_until(lambda: not any(map(is_alive, family)), 30)
    assert list(scratch.glob("byoc-*")) == []
    shutil.rmtree(scratch)


@pytest.mark.slow
def test_kill_9_of_a_search_ends_its_trial(tmp_path):
    flags = ["--recipe", PROBE, "--range", "dropout=0.01:0.5", "--output-dir", tmp_path]
    log = tmp_path / "trial-1/log.txt"
    search = start_byoc("tune", *flags, variables=fault("wait", step=1))
    try:
        wait_until(lambda: log.exists() and "The probe is waiting" in log.read_text())
        family = psutil.Process(search.pid).children(recursive=True)
    finally:
        search.kill()
    assert family
    wait_until(lambda: not any(map(is_alive, family)), 30)


@pytest.mark.slow
def test_kill_9_of_a_server_leaves_no_process_and_no_listener():
    endpoint, model = Endpoint(free_port()), REPOSITORY / "tests/formats/1/model"
    with subprocess.Popen([*BYOC, "serve", "--model", model, "--port", str(endpoint.port)]) as server:
        try:
            wait_until(endpoint.is_up)
            assert endpoint.predict([[1, 0, 0, 0]])
            family = psutil.Process(server.pid).children(recursive=True)
        finally:
            server.kill()
    wait_until(lambda: not any(map(is_alive, family)), 30)
    assert not endpoint.is_up()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
