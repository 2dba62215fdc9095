"""FSDP and the pipeline train what one process would."""

import pytest

from support import PROBE, SAMPLE
from support.jobs import assert_close, assert_same_result, fault, listing

pytestmark = pytest.mark.slow
EXTENSION_CASES = PROBE.with_name("extension_cases.py")
FSDP, PIPELINE = {"strategy": "fsdp"}, {"strategy": "pipeline"}
# 49 leaves a last batch of one sample.
SGD = {"recipe": PROBE, "epochs": 3, "samples": 49}
CLIPPED = {"trainer.gradient-clip-val": 0.2, "trainer.accumulate-grad-batches": 3}


@pytest.mark.parametrize(
    ("split", "ranks", "batch_size", "extra"),
    [
        (FSDP, 2, 8, {}),
        (FSDP, 4, 4, CLIPPED),
        (PIPELINE | {"microbatches": 4}, 2, 16, {}),
        (PIPELINE | {"microbatches": 4, "pipeline": "interleaved", "partitions": 3}, 3, 16, {}),
        (PIPELINE | {"microbatches": 2}, 4, 8, CLIPPED),
    ],
    ids=["fsdp", "fsdp-clipped", "gpipe", "1f1b", "2x2-clipped"],
)
def test_it_matches_one_process(job, split, ranks, batch_size, extra):
    one = job(SGD | extra | {"batch-size": 16}).succeed()
    assert_close(job(SGD | extra | split | {"batch-size": batch_size}, ranks).succeed(), one)


@pytest.mark.parametrize(("split", "ranks"), [(FSDP, 3), (PIPELINE, 4)], ids=["fsdp", "pipeline"])
def test_it_resumes_exactly_with_no_shared_disk(job, split, ranks):
    stochastic = {"optimizer": "adam", "dropout": 0.3, "noise": 0.1, "batch-norm": True, "scheduler": "step"}
    hyperparameters = SGD | split | stochastic | {"samples": 50, "batch-size": 4, "checkpoint-every-steps": 2}
    first = job(hyperparameters, ranks, variables=fault("die", step=3, rank=1)).interrupt()
    second = first.restarted(job, variables=fault("stop", "validation_batch_start", 1, rank=1)).interrupt()
    assert_same_result(second.restarted(job).succeed(), job(hyperparameters, ranks).succeed())


def test_a_checkpoint_moves_between_the_strategies(job):
    adam = SGD | {"optimizer": "adam", "learning-rate": 0.01, "batch-size": 16}
    attempt = job(adam | FSDP | {"batch-size": 8, "epochs": 1}, 2).succeed()
    attempt = attempt.restarted(job, hyperparameters=adam | PIPELINE | {"epochs": 2}).succeed()
    attempt = attempt.restarted(job, hyperparameters=adam | {"epochs": 3}, hosts=1).succeed()
    last = adam | {"epochs": 4}
    attempt = attempt.restarted(job, hyperparameters=last | FSDP | {"batch-size": 8}, hosts=2).succeed()
    assert_close(attempt, job(last).succeed())


def test_fsdp_scores_uneven_shards_exactly(job, tmp_path):
    channels = {
        "train": listing(tmp_path / "train", range(10), range(10, 31)),
        "validation": listing(tmp_path / "validation", range(20), range(20, 23)),
        "test": listing(tmp_path / "test", None, range(7)),
    }
    done = job(SGD | FSDP | {"batch-size": 2}, 2, channels).succeed()
    assert_close(done, job(SGD | {"batch-size": 2}, 2, channels).succeed())


@pytest.mark.parametrize("split", [FSDP, PIPELINE], ids=["fsdp", "pipeline"])
def test_the_autoencoder_is_split_tested_drawn_and_scored_again(job, split):
    done = job(split | {"epochs": 2}, 2, {"train": SAMPLE}).succeed()
    assert done.metrics[-1]["test_loss"] < 0.07 and (done.data_dir / "reconstructions.png").is_file()
    again = job(split | {"task": "test"}, 2, {"model": done.model_dir, "test": SAMPLE}).succeed()
    assert again.metrics == [pytest.approx(done.metrics[-1], rel=1e-5)]


def test_a_step_that_draws_noise_scores_the_noise_that_went_in(job):
    hyperparameters = PIPELINE | {"recipe": EXTENSION_CASES, "model-class": "WrappedStages", "samples": 400}
    # Against other noise, the loss could not fall below 1.
    assert job(hyperparameters, 2).succeed().metrics[-2]["train_loss"] < 0.2


def test_a_job_for_the_retired_library_runs_as_a_pipeline(job):
    flags = {
        "mp_parameters": {"partitions": 2, "microbatches": 4, "pipeline": "interleaved", "optimize": "speed"},
        "sagemaker_mpi_enabled": "true",
        "sagemaker_mpi_num_of_processes_per_host": 2,
        "sagemaker_distributed_dataparallel_enabled": "false",
    }
    log = job(SGD | flags).succeed().log
    assert "Pipeline: 2 stages x 1 replica(s), 4 microbatches." in log
    assert "optimize=speed has no equivalent" in log and log.count("no equivalent") == 1


@pytest.mark.parametrize(
    ("hyperparameters", "hosts", "words"),
    [
        (FSDP | {"model-class": "Scalar"}, 2, "cannot shard 'gain', which is a single number"),
        (PIPELINE | {"model-class": "LooseWeight"}, 2, "needs 'gain' in one stage, and it is in none"),
        (PIPELINE | {"model-class": "BetweenLayers"}, 2, "differs before layer 2, a Identity"),
        (PIPELINE | {"model-class": "Penalised"}, 2, "the last stage, which does not hold 'net.0.weight'"),
        (PIPELINE | {"model-class": "OtherStages"}, 2, "but they compute something else"),
        (PIPELINE | {"model-class": "KeepsItsLosses"}, 2, "KeepsItsLosses.losses differs between the ranks"),
        (PIPELINE | {"partitions": 4}, 4, "partitions is 4, but pipeline_stages() gives 3"),
        (PIPELINE, 3, "does not divide 3 rank(s): 3 host(s) x 1 process(es). Use 2 or 4 ranks"),
        (PIPELINE | {"microbatches": 3}, 2, "Use a batch size of 6 or 9, or microbatches of [1, 2, 4, 8]"),
    ],
)
def test_what_cannot_be_split_is_refused_by_name(job, hyperparameters, hosts, words):
    assert words in job({"recipe": EXTENSION_CASES, "model-class": "Plain"} | hyperparameters, hosts).fail()
