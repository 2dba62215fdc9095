"""Recipes as people really write them give the same model on any cluster, and across a restart."""

import pytest

from support import RECIPES
from support.jobs import assert_close, assert_same_result, fault

pytestmark = pytest.mark.slow
PATTERNS = {
    "recipe": RECIPES / "common_patterns.py",
    "model-class": "Plain",
    "data-class": "Data",
    "epochs": 2,
}


@pytest.mark.parametrize(
    ("model", "change"),
    [
        ("Ranking", {}),
        ("Ranking", {"strategy": "pipeline", "batch-size": 22}),
        ("Gathering", {"collectives-in-steps": True}),
        ("InPlace", {"strategy": "fsdp"}),
        ("InPlace", {"strategy": "pipeline", "batch-size": 22}),
    ],
)
def test_two_ranks_match_one(job, model, change):
    # Of 45 training and 23 validation samples, each leaves a last batch that only one rank gets.
    common = PATTERNS | {"model-class": model, "samples": 45}
    two = job(common | {"batch-size": 11} | change, 2).succeed()
    assert_close(two, job(common | {"batch-size": 22}).succeed())


@pytest.mark.parametrize(
    "change",
    [
        {"data-class": "RandomParts"},
        {"data-class": "RandomParts", "trainer.reload-dataloaders-every-n-epochs": 2},
        {"data-class": "Stream"},
    ],
)
def test_a_loader_that_draws_random_numbers_resumes_exactly(job, change):
    hyperparameters = PATTERNS | change | {"epochs": 6, "dropout": 0.2, "checkpoint-every-steps": 1}
    first = job(hyperparameters, 2, variables=fault("die", step=14)).interrupt()
    reference = job(hyperparameters, 2).succeed()
    assert_same_result(first.restarted(job).succeed(), reference)
    first_epoch = [sample for epoch, _, _, sample in reference.seen("train") if epoch == 0]
    assert len(set(first_epoch)) == len(first_epoch)
