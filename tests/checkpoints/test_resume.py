"""An interrupted job ends as if it had never been interrupted."""

import re
import signal

import numpy as np
import pytest

from support import PROBE, SAMPLE
from support.chaos import run_chaos, run_worker_kills
from support.jobs import assert_same_result, case, fault, listing

pytestmark = pytest.mark.slow
# Everything that makes a resume hard, at once.
STOCHASTIC = {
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


def interrupted(job, hyperparameters, hosts, faults):
    """Run into each fault in turn, restarting after it, and then to the end."""
    attempt = job(hyperparameters, hosts=hosts, variables=faults[0])
    for variables in [*faults[1:], None]:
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
    faults = [
        fault("die", step=3),
        fault("die", "validation_batch_start", step=7, rank=hosts - 1),
        fault("die", "train_epoch_start", step=9),
    ]
    last = interrupted(job, STOCHASTIC | extra, hosts, faults)
    assert resumed_step(last) >= 8
    assert_same_result(last, job(STOCHASTIC | extra, hosts=hosts).succeed())


@pytest.mark.parametrize("action", ["die", "stop"])
def test_interruptions_at_the_very_end_change_nothing(job, action):
    hyperparameters = STOCHASTIC | {"epochs": 2, "scheduler": "epoch", "checkpoint-every-steps": 1}
    faults = [
        fault(action, "validation_start", step=46),
        fault(action, "export"),
        fault(action, "test_start"),
    ]
    assert_same_result(interrupted(job, hyperparameters, 1, faults), job(hyperparameters).succeed())


# benchmarks/chaos.py runs each of these two with either strategy, and for longer.
def test_chaos_in_start_up_training_validation_saving_and_export_changes_nothing(tmp_path):
    run_chaos(tmp_path, interruptions=5, seed=1, strategy="ddp")


def test_workers_that_are_killed_at_random_moments_change_nothing(tmp_path):
    run_worker_kills(tmp_path, kills=2, seed=1, strategy="fsdp")


def test_early_stopping_remembers_how_long_it_has_waited(job):
    hyperparameters = STOCHASTIC | {"epochs": 60, "early-stopping-patience": 3, "learning-rate": 0.3}
    reference = job(hyperparameters, hosts=2).succeed()
    last, best = reference.config["step"], reference.config["best_step"]
    assert last == best + 3 * 12 < 60 * 12
    faults = [fault("die", step=last - 15), fault("die", "export")]
    assert_same_result(interrupted(job, hyperparameters, 2, faults), reference)


def test_the_autoencoder_resumes_from_checkpoints_taken_by_time(job):
    hyperparameters = {"epochs": 6, "checkpoint-every-seconds": 0.2}
    first = job(hyperparameters, hosts=2, channels={"train": SAMPLE}).start()
    first.run_until(lambda: list(first.hosts[0].checkpoints.glob("checkpoint-000002-*.ckpt")))
    first.kill()
    assert first.wait() == [-signal.SIGKILL] * 2
    second = first.restarted(job).succeed()
    assert 0 < resumed_step(second) < second.config["step"]
    assert_same_result(second, job({"epochs": 6}, hosts=2, channels={"train": SAMPLE}).succeed())


@pytest.mark.parametrize("signalled", [0, 2])
def test_sigterm_to_any_one_host_stops_all_and_loses_no_step(job, signalled):
    hyperparameters = STOCHASTIC | {"checkpoint-every-steps": 1000}
    first = job(hyperparameters, hosts=3, variables=fault("stop", step=10, rank=signalled))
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
    started.run_until(lambda: all(host.has_children for host in started.hosts))
    started.hosts[1].signal(signal.SIGTERM)
    assert started.wait() == [143, 143]


@pytest.mark.parametrize(("hosts", "batch_size"), [(3, 4), (1, 7)])
def test_another_cluster_continues_from_the_same_sample(job, hosts, batch_size):
    hyperparameters = {"recipe": PROBE, "epochs": 2, "samples": 200, "batch-size": 4}
    first = job(hyperparameters, hosts=2, variables=fault("stop", step=3))
    assert first.start().wait() == [143, 143]
    second = first.restarted(job, hosts=hosts, hyperparameters=hyperparameters | {"batch-size": batch_size})
    seen = first.seen("train") + second.succeed().seen("train")
    assert sorted((epoch, sample) for epoch, _, _, sample in seen) == [
        (e, s) for e in (0, 1) for s in range(200)
    ]
    assert second.metrics[0]["train/sample"] == 99.5


def test_uneven_shards_resume_exactly(job, tmp_path):
    channels = {"train": listing(tmp_path / "train", range(12), range(12, 50))}
    first = job(STOCHASTIC, hosts=2, channels=channels, variables=fault("die", step=17))
    first.interrupt()
    assert_same_result(first.restarted(job).succeed(), job(STOCHASTIC, hosts=2, channels=channels).succeed())


@pytest.mark.parametrize("shorter", [{"epochs": 2}, {"max-steps": 30}])
def test_raising_the_limit_continues_a_finished_run(job, shorter):
    hyperparameters = STOCHASTIC | {"scheduler": "epoch"}
    longer = (
        job(hyperparameters | shorter).succeed().restarted(job, hyperparameters=hyperparameters).succeed()
    )
    reference = job(hyperparameters).succeed()
    assert longer.metrics == reference.metrics
    np.testing.assert_equal(longer.weights, reference.weights)


def test_restarting_a_finished_run_exports_and_prints_the_objective_again(job):
    first = job(STOCHASTIC, hosts=2).succeed()
    again = first.restarted(job).succeed()
    assert again.seen("train") == []
    assert_same_result(again, first)
    assert re.findall(r"train_loss=\S+", again.log) == re.findall(r"train_loss=\S+", first.log)[-1:]


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_stop_takes_effect_after_the_first_step_that_turns_slow(job, hosts):
    made = job(case("TurnsSlow", samples=999, **{"batch-size": 4}), hosts).start().wait_for("Slow step 42.")
    made.hosts[-1].signal(signal.SIGTERM)
    assert (
        made.wait() == [143] * hosts and "Stopped at step 43." in made.log and "Slow step 43" not in made.log
    )
