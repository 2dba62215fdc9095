"""Every host fails, soon, and each one's failure file starts with the real cause."""

import os
import signal
import time

import pytest

from support import PROBE, REPOSITORY, SAMPLE
from support.jobs import fault

pytestmark = pytest.mark.slow
LONG = {"recipe": PROBE, "epochs": 1000}


@pytest.mark.parametrize(
    ("action", "rank", "start"),
    [
        ("raise", 3, "127.0.0.2 (rank 3): ValueError: the probe was asked to fail"),
        (
            "sigkill",
            2,
            "127.0.0.2 (rank 2): the worker was killed by SIGKILL, which usually means that it ran",
        ),
        ("segfault", 0, "127.0.0.1 (rank 0): the worker was killed by SIGSEGV"),
    ],
)
def test_every_host_names_the_worker_that_failed(job, action, rank, start):
    hyperparameters = LONG | {"processes-per-host": 2}
    reason = job(hyperparameters, hosts=2, variables=fault(action, step=5, rank=rank)).fail()
    assert reason.startswith(start) and len(reason) <= 1024
    assert action == "sigkill" or "probe.py" in reason


@pytest.mark.parametrize("lost", [0, 2])
@pytest.mark.parametrize(("action", "words"), [("die", "died"), ("freeze", "has not answered for 4 s")])
def test_a_host_that_dies_or_freezes_is_named(job, lost, action, words):
    started = job(LONG | {"peer-timeout": 4}, hosts=3, variables=fault(action, step=5, rank=lost)).start()
    others = [host for host in started.hosts if host is not started.hosts[lost]]
    assert started.wait(others) == [1, 1]
    for host in others:
        assert host.failure.startswith(f"127.0.0.{lost + 1}: {words}")


def test_a_supervisor_that_crashes_leaves_its_stack_in_the_log(job):
    started = job(LONG, variables=fault("wait")).start().wait_for("The probe is waiting")
    started.hosts[0].signal(signal.SIGSEGV)
    assert started.wait() == [-signal.SIGSEGV]
    assert "Segmentation fault" in started.log and "supervisor.py" in started.log


def test_a_stuck_worker_is_named_with_its_stack(job):
    reason = job(LONG | {"stall-timeout": 3}, hosts=2, variables=fault("hang", step=5, rank=1)).fail()
    assert reason.startswith("127.0.0.2 (rank 1): the worker is stuck: no progress for 3 s")
    assert "in hang_in_user_code" in reason


def test_an_import_that_hangs_is_named_on_every_host_with_its_stack(job, tmp_path):
    (tmp_path / "hangs.py").write_text(
        "import os, time\n"
        "def fetch_vocabulary(): time.sleep(3600)\n"
        "if os.environ['SAGEMAKER_BASE_DIR'].endswith('.2'): fetch_vocabulary()\n" + PROBE.read_text()
    )
    reason = job({"recipe": tmp_path / "hangs.py", "stall-timeout": 2, "join-timeout": 8}, 2).fail()
    assert reason.startswith("127.0.0.2: the job's code is still being imported after 8 s")
    assert "hangs.py:2 in fetch_vocabulary" in reason


def test_an_installation_that_hangs_has_a_deadline_too(job, tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    # Reading this blocks until it is written.
    os.mkfifo(source / "more.txt")
    (source / "requirements.txt").write_text("-r more.txt\n")
    sooner = "import lightning_byoc.launch.supervisor as it\nit.SETUP_SECONDS = 1\n"
    (source / "train.py").write_text(sooner + (REPOSITORY / "train.py").read_text())
    sdk = {"sagemaker_program": "train.py", "sagemaker_submit_directory": source}
    made = job(sdk | {"recipe": PROBE, "stall-timeout": 1, "join-timeout": 1})
    assert "installing requirements.txt or importing Lightning has not ended" in made.fail()
    assert "in _logical_lines" in made.log


def test_a_slow_download_and_a_long_validation_are_no_false_alarm(job):
    job(
        {"recipe": PROBE.with_name("slow.py"), "epochs": 1, "stall-timeout": 3, "peer-timeout": 3}, hosts=2
    ).succeed()


def test_a_stalled_checkpoint_disk_is_not_taken_for_a_frozen_host(job):
    made = job({"recipe": PROBE, "epochs": 1, "peer-timeout": 4}, hosts=2, variables=fault("wait", step=2))
    # Writing to this blocks until it is read.
    os.mkfifo(stalled := made.hosts[0].checkpoints / "attempts-000000001.json.sagemaker-ignore")
    made.start().wait_for("The probe is waiting.")
    time.sleep(5)
    assert made.hosts[1].status is None, made.log
    assert b"steps_taken" in stalled.read_bytes()
    (made.hosts[0].root / "go").touch()
    assert made.wait() == [0, 0]
    assert not any(made.hosts[0].checkpoints.glob("attempts-*"))


def test_no_host_succeeds_while_the_export_can_still_fail(job):
    started = job({"recipe": PROBE, "epochs": 1}, hosts=2, variables=fault("wait", "export")).start()
    started.wait_for("The probe is waiting.")
    time.sleep(1)
    assert started.hosts[1].status is None
    (started.model_dir / "config.json.partial").mkdir()
    (started.hosts[0].root / "go").touch()
    assert started.wait() == [1, 1]


def test_sigterm_after_a_peers_failure_is_no_clean_stop(job):
    started = job(LONG, hosts=2, variables=fault("wait", step=5)).start()
    started.wait_for("The probe is waiting.")
    started.hosts[1].signal_everything(signal.SIGKILL)
    started.hosts[0].signal(signal.SIGTERM)
    assert started.wait(started.hosts[:1]) == [1]
    assert started.hosts[0].failure.startswith("127.0.0.2: died")


@pytest.mark.parametrize("absent", [0, 2])
def test_a_host_that_never_joins_is_named(job, absent):
    made = job(LONG | {"join-timeout": 3}, hosts=3)
    present = [host for host in made.hosts if host is not made.hosts[absent]]
    assert made.start(present).wait() == [1, 1]
    for host in present:
        assert host.failure.startswith(f"127.0.0.{absent + 1}: did not join within 3 s")


def test_a_late_first_host_is_waited_for(job):
    made = job({"recipe": PROBE, "epochs": 1}, hosts=2)
    made.start(made.hosts[1:])
    time.sleep(2)
    assert made.start(made.hosts[:1]).wait() == [0, 0]


@pytest.mark.parametrize(
    ("hyperparameters", "words"),
    [
        ({"learning-rte": 1}, "unknown hyperparameter 'learning-rte'. Did you mean 'learning-rate'?"),
        ({"batch-size": "many"}, "hyperparameter 'batch-size' cannot be 'many'"),
        ({}, "no training digits"),
    ],
)
def test_hyperparameters_are_checked_before_the_empty_channel_fails(job, tmp_path, hyperparameters, words):
    (tmp_path / "empty").mkdir()
    assert words in job(hyperparameters, hosts=2, channels={"train": tmp_path / "empty"}).fail()


def test_a_sagemaker_job_never_falls_back_on_the_sample(job):
    assert "there are no digits to train on" in job({}).fail()


def test_a_cut_idx_file_is_named(job, tmp_path):
    name = "train-images-idx3-ubyte.gz"
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / name).write_bytes((SAMPLE / name).read_bytes()[:9000])
    assert f"{name} cannot be read" in job({}, channels={"train": tmp_path / "cut"}).fail()


def test_a_loss_that_is_no_longer_finite_fails(job):
    made = job(LONG | {"learning-rate": 1e9}, hosts=2)
    assert "no longer finite" in made.fail()
    assert not (made.model_dir / "config.json").exists()


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("hyperparameters", '{"epochs": ', "hyperparameters.json cannot be read as JSON"),
        ("resourceconfig", '{"hosts": ["a"], "current_host": "b"}', "'current_host' is 'b'"),
        ("inputdataconfig", "[]", "inputdataconfig.json must hold a JSON object"),
        ("inputdataconfig", '{"train": {"TrainingInputMode": "Pipe"}}', "channel 'train' uses Pipe mode"),
    ],
)
def test_a_config_file_that_cannot_be_followed_is_named(job, file, content, words):
    made = job({})
    (made.hosts[0].root / f"input/config/{file}.json").write_text(content)
    assert words in made.fail()
