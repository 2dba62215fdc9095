"""An interrupted job ends as if it had never been interrupted."""

import re
import signal

import numpy as np
import pytest

from support import PROBE, SAMPLE, wait_until
from support.chaos import run_chaos
from support.jobs import assert_same_result, listing, trouble

# Everything that makes a resume hard, at once.
RESTLESS = {
    "recipe": PROBE,
    "epochs": 4,
    "samples": 90,
    "batch-size": 4,
    "optimizer": "adam",
    "dropout": 0.3,
    "noise": 0.1,
    "batch-norm": True,
    "checkpoint-every-steps": 2,
}


def resumed_step(job):
    return int(re.search(r"Resuming from step (\d+)", job.log)[1])


def interrupted(job, hyperparameters, hosts, troubles):
    """Run into each trouble in turn, restarting after it, and then to the end."""
    attempt = job(hyperparameters, hosts=hosts, variables=troubles[0])
    for variables in [*troubles[1:], None]:
        attempt.interrupt()
        attempt = attempt.restarted(job, variables=variables)
    return attempt.succeed()


@pytest.mark.parametrize(
    ("hosts", "extra"),
    [
        (1, {"scheduler": "step", "num-workers": 2}),
        (2, {"scheduler": "epoch", "num-workers": 1, "trainer.accumulate-grad-batches": 3}),
        (3, {"scheduler": "plateau", "trainer.val-check-interval": 3, "find-unused-parameters": False}),
        (2, {"processes-per-host": 2, "trainer.num-sanity-val-steps": 2, "trainer.gradient-clip-val": 0.5}),
    ],
    ids=["1-rank", "2-ranks", "3-ranks", "4-ranks"],
)
def test_a_job_killed_again_and_again_ends_bit_identical(job, hosts, extra):
    troubles = [
        trouble("die", step=3),
        trouble("die", "validation_batch_start", step=7, rank=hosts - 1),
        trouble("die", "train_epoch_start", step=9),
    ]
    last = interrupted(job, RESTLESS | extra, hosts, troubles)
    assert resumed_step(last) >= 8
    assert_same_result(last, job(RESTLESS | extra, hosts=hosts).succeed())


@pytest.mark.parametrize("action", ["die", "stop"])
def test_interruptions_at_the_very_end_change_nothing(job, action):
    hyperparameters = RESTLESS | {"epochs": 2, "scheduler": "epoch", "checkpoint-every-steps": 1}
    troubles = [
        trouble(action, "validation_start", step=46),
        trouble(action, "export"),
        trouble(action, "test_start"),
    ]
    assert_same_result(interrupted(job, hyperparameters, 1, troubles), job(hyperparameters).succeed())


def test_chaos_in_start_up_training_validation_saving_and_export_changes_nothing(tmp_path):
    run_chaos(tmp_path, interruptions=5, seed=1)


def test_early_stopping_remembers_how_long_it_has_waited(job):
    hyperparameters = RESTLESS | {"epochs": 60, "early-stopping-patience": 3, "learning-rate": 0.3}
    reference = job(hyperparameters, hosts=2).succeed()
    last, best = reference.config["step"], reference.config["best_step"]
    assert last == best + 3 * 12 < 60 * 12
    troubles = [trouble("die", step=last - 15), trouble("die", "export")]
    assert_same_result(interrupted(job, hyperparameters, 2, troubles), reference)


def test_the_autoencoder_resumes_from_checkpoints_taken_by_time(job):
    hyperparameters = {"epochs": 6, "checkpoint-every-seconds": 0.2}
    first = job(hyperparameters, hosts=2, channels={"train": SAMPLE}).start()
    wait_until(lambda: list(first.hosts[0].checkpoints.glob("checkpoint-000002-*.ckpt")))
    first.kill()
    assert first.wait() == [-signal.SIGKILL] * 2
    second = first.restarted(job).succeed()
    assert 0 < resumed_step(second) < second.config["step"]
    assert_same_result(second, job({"epochs": 6}, hosts=2, channels={"train": SAMPLE}).succeed())


@pytest.mark.parametrize("signalled", [0, 2])
def test_sigterm_to_any_one_host_stops_all_and_loses_no_step(job, signalled):
    hyperparameters = RESTLESS | {"checkpoint-every-steps": 1000}
    first = job(hyperparameters, hosts=3, variables=trouble("stop", step=10, rank=signalled))
    assert first.start().wait() == [143] * 3
    trained = {rank: step + 1 for _, step, rank, _ in first.seen("train")}
    assert set(trained.values()) == {first.config["step"]}
    assert first.config["finished"] is False and first.weights
    assert not any((host.root / "output/failure").exists() for host in first.hosts)
    second = first.restarted(job).succeed()
    assert resumed_step(second) == first.config["step"]
    reference = job(hyperparameters, hosts=3).succeed()
    assert_same_result(second, reference)
    assert first.seen("train") + second.seen("train") == reference.seen("train")


def test_sigterm_during_start_up_is_a_stop_too(job):
    started = job({"recipe": PROBE}, hosts=2, cold=True).start()
    wait_until(lambda: all(host.has_children for host in started.hosts))
    started.hosts[1].signal(signal.SIGTERM)
    assert started.wait() == [143, 143]


@pytest.mark.parametrize(("hosts", "batch_size"), [(3, 4), (1, 7)])
def test_another_cluster_continues_from_the_same_sample(job, hosts, batch_size):
    hyperparameters = {"recipe": PROBE, "epochs": 2, "samples": 200, "batch-size": 4}
    first = job(hyperparameters, hosts=2, variables=trouble("stop", step=3))
    assert first.start().wait() == [143, 143]
    second = first.restarted(job, hosts=hosts, hyperparameters=hyperparameters | {"batch-size": batch_size})
    seen = first.seen("train") + second.succeed().seen("train")
    assert sorted((epoch, sample) for epoch, _, _, sample in seen) == [
        (e, s) for e in (0, 1) for s in range(200)
    ]
    assert second.metrics[0]["train/sample"] == 99.5


def test_uneven_shards_resume_exactly(job, tmp_path):
    channels = {"train": listing(tmp_path / "train", range(12), range(12, 50))}
    first = job(RESTLESS, hosts=2, channels=channels, variables=trouble("die", step=17))
    first.interrupt()
    assert_same_result(first.restarted(job).succeed(), job(RESTLESS, hosts=2, channels=channels).succeed())


@pytest.mark.parametrize("shorter", [{"epochs": 2}, {"max-steps": 30}])
def test_raising_the_limit_continues_a_finished_run(job, shorter):
    hyperparameters = RESTLESS | {"scheduler": "epoch"}
    longer = (
        job(hyperparameters | shorter).succeed().restarted(job, hyperparameters=hyperparameters).succeed()
    )
    reference = job(hyperparameters).succeed()
    assert longer.metrics == reference.metrics
    np.testing.assert_equal(longer.weights, reference.weights)


def test_restarting_a_finished_run_exports_and_prints_the_objective_again(job):
    first = job(RESTLESS, hosts=2).succeed()
    again = first.restarted(job).succeed()
    assert again.seen("train") == []
    assert_same_result(again, first)
    assert re.findall(r"train_loss=\S+", again.log) == re.findall(r"train_loss=\S+", first.log)[-1:]
