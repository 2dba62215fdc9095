"""The checkpoint folder: what goes into it, and which file a restart trusts."""

import gc
import shutil
import time
from collections import deque
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_byoc.checkpoints.file_names import checkpoints_in
from lightning_byoc.checkpoints.latest import _open
from lightning_byoc.checkpoints.serialization import from_plain, to_plain
from lightning_byoc.checkpoints.writer import CheckpointWriter
from lightning_byoc.sagemaker.failure import JobError
from support import PROBE, REPOSITORY
from support.jobs import assert_same_result, fault

SHORT = {"recipe": PROBE, "epochs": 2, "batch-size": 4, "dropout": 0.2, "checkpoint-every-steps": 2}


def killed_at_step_9(job, **keywords):
    first = job(SHORT, variables=fault("die", step=9), **keywords)
    first.interrupt()
    return first


def test_one_host_writes_a_few_files_that_load_without_running_code(job):
    done = job(SHORT, hosts=2).succeed()
    files = sorted(done.hosts[0].checkpoints.iterdir())
    assert len(files) == 3 and not any(done.hosts[1].checkpoints.iterdir())
    for file in files:
        assert torch.load(file, weights_only=True)["lightning_byoc"]["format_version"] == 4


def test_hosts_agree_on_the_newest_whole_checkpoint_wherever_it_is(job):
    second = killed_at_step_9(job, hosts=2).restarted(job)
    for host in second.hosts:
        newest, middle, _ = checkpoints_in(host.checkpoints)
        content = bytearray(newest.read_bytes())
        content[len(content) // 3] ^= 1
        newest.write_bytes(content[:-40] if host is second.hosts[0] else content)
    (second.hosts[0].checkpoints / middle.name).unlink()
    second.succeed()
    assert f"Warning: {newest.name} is torn or damaged" in second.log and f"in {middle.name}" in second.log
    assert_same_result(second, job(SHORT, hosts=2).succeed())


def test_with_no_usable_checkpoint_the_job_says_so_and_reuses_no_name(job):
    second = killed_at_step_9(job).restarted(job)
    torn = checkpoints_in(second.hosts[0].checkpoints)
    for file in torn:
        file.write_bytes(b"")
    assert "is usable, so training starts over" in second.succeed().log
    assert min(file.name for file in second.hosts[0].checkpoints.iterdir()) > torn[0].name


def test_another_runs_checkpoint_is_refused_by_its_difference_and_kept(job):
    first = job(SHORT).succeed()
    for change, difference in [
        (SHORT | {"learning-rate": 0.01}, "model.learning-rate was 0.05 and is now 0.01"),
        (SHORT | {"seed": 3}, "seed was 0 and is now 3"),
        (SHORT | {"epochs": 1}, "epochs is 1, but"),
        ({"download": True}, "recipe was 'probe' and is now 'autoencoder'"),
    ]:
        second = first.restarted(job, hyperparameters=change)
        assert difference in second.fail()
        assert len(checkpoints_in(second.hosts[0].checkpoints)) == 3


def test_tuning_trials_resume_only_themselves(job):
    trial = SHORT | {"_tuning_objective_metric": "Train Loss"}
    first = job(trial, variables={"TRAINING_JOB_NAME": "search-1"}).succeed()
    other = first.restarted(job, variables={"TRAINING_JOB_NAME": "search-10"}).succeed()
    assert "Resuming" not in other.log
    assert sorted(path.name for path in other.hosts[0].checkpoints.iterdir()) == ["search-1", "search-10"]
    assert "Resuming" in other.restarted(job, variables={"TRAINING_JOB_NAME": "search-1"}).succeed().log


def test_resume_from_reads_a_channel_until_the_job_has_checkpoints_of_its_own(job, tmp_path):
    earlier = tmp_path / "earlier"
    shutil.copytree(killed_at_step_9(job).hosts[0].checkpoints, earlier / "some-job")
    before = sorted(earlier.rglob("*"))
    hyperparameters, channels = SHORT | {"resume-from": "earlier"}, {"earlier": earlier}
    second = job(hyperparameters, channels=channels, variables=fault("die", step=15))
    second.interrupt()
    third = second.restarted(job).succeed()
    assert "Resuming from step 8" in second.log and "Resuming from step 14" in third.log
    assert_same_result(third, job(SHORT).succeed())
    assert sorted(earlier.rglob("*")) == before
    shutil.rmtree(earlier / "some-job")
    assert "holds no usable checkpoint" in job(hyperparameters, channels=channels).fail()


def test_checkpointconfig_moves_the_folder(job):
    made = job(SHORT)
    made.hosts[0].write_config("checkpointconfig", {"LocalPath": "/opt/ml/state"})
    assert checkpoints_in(made.succeed().hosts[0].root / "state")


def test_a_folder_that_cannot_be_written_fails_before_training(job):
    made = job(SHORT)
    made.hosts[0].checkpoints.rmdir()
    made.hosts[0].checkpoints.touch()
    assert f"cannot write to {made.hosts[0].checkpoints}" in made.fail()
    assert made.seen("train") == []


def test_pruning_spares_what_is_uploading_and_the_newest_that_s3_has(tmp_path):
    folder = CheckpointWriter(tmp_path, 0, [])
    for step in range(1, 8):
        folder.write({}, step)
        if suffix := {1: "uploaded", 2: "uploaded", 3: "uploading"}.get(step):
            Path(f"{checkpoints_in(tmp_path)[0]}.sagemaker-{suffix}").touch()
    assert [file.stem[-1] for file in checkpoints_in(tmp_path)] == list("76532")


@pytest.mark.slow
def test_a_stop_waits_for_its_upload_longer_than_the_15_seconds_of_a_finished_job(job):
    stopping = job({"recipe": PROBE, "epochs": 2, "batch-size": 4}, variables=fault("stop", step=3))
    (host,) = stopping.hosts
    (host.checkpoints / "earlier.sagemaker-uploaded").touch()
    stopping.start().run_until(lambda: checkpoints_in(host.checkpoints))
    time.sleep(20)
    assert host.status is None
    Path(f"{checkpoints_in(host.checkpoints)[0]}.sagemaker-uploaded").touch()
    assert stopping.wait() == [143]


def test_a_large_checkpoint_holds_the_step_that_it_was_taken_at(job):
    wide = {"recipe": PROBE.with_name("wide.py"), "epochs": 1, "checkpoint-every-steps": 2}
    done = job(wide).succeed()
    again = done.restarted(job)
    for file in checkpoints_in(again.hosts[0].checkpoints)[:2]:
        file.unlink()
    assert "Resuming from step 6," in again.succeed().log
    assert_same_result(again, done)


def test_a_write_that_fails_behind_training_is_reported(tmp_path):
    folder = CheckpointWriter(tmp_path / "gone", 0, [])
    folder.write({"large": torch.zeros(2**23)}, 1)
    with pytest.raises(JobError, match="cannot write a checkpoint"):
        folder.wait_for_upload(0)


def test_arrays_and_paths_survive_a_weights_only_load(tmp_path):
    state = {"array": np.arange(6.0).reshape(2, 3), "path": Path("/a b"), "recent": deque([np.float32(2)], 5)}
    torch.save(to_plain(state), tmp_path / "state")
    loaded = from_plain(torch.load(tmp_path / "state", weights_only=True))
    np.testing.assert_equal(loaded, state)
    assert loaded["recent"].maxlen == 5
    with pytest.raises(JobError, match=r"checkpoint\['odd'\] holds a range"):
        to_plain({"odd": range(3)})


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_optimizer_does_not_keep_the_pages_of_the_weights_or_the_best_weights(tmp_path):
    (file,) = checkpoints_in(REPOSITORY / "tests/formats/1/checkpoints")
    content = _open(copy := Path(shutil.copy(file, tmp_path)))

    def mappings():
        gc.collect()
        return Path("/proc/self/maps").read_text().count(str(copy))

    assert mappings() == 3
    del content["state_dict"], content["lightning_byoc"]["best"]
    assert mappings() == 1
