"""What a job leaves opens in a fresh process."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_byoc import load_model
from support import PROBE, RECIPES, SAMPLE, run
from support.jobs import case, listing
from support.server import serving


def test_the_exported_autoencoder_scores_what_the_job_reported(job):
    from lightning_byoc.recipes.digit_files import DigitFiles

    done = job({"epochs": 1}, hosts=2, channels={"train": SAMPLE}).succeed()
    model, digits = load_model(done.model_dir), torch.from_numpy(DigitFiles(SAMPLE).read("test")) / 255
    assert ((model(digits) - digits) ** 2).mean().item() == pytest.approx(
        done.metrics[-1]["test_loss"], rel=1e-5
    )
    assert [tuple(p.shape) for p in model.parameters()][::2] == [(128, 784), (3, 128), (128, 3), (784, 128)]
    assert not any(done.hosts[1].root.glob("model/*"))


def test_a_users_model_loads_with_its_source_gone(job, tmp_path):
    code = shutil.copytree(RECIPES, tmp_path / "code")
    given = {
        "learning-rate": 0.1,
        "optimizer": "sgd",
        "amp": 0,
        "resume": None,
        "layers": [1],
        "cfg": {},
        "tag": "7",
    }
    done = job({"recipe": "typed.py", "epochs": 1} | given, channels={"code": code}).succeed()
    shutil.rmtree(code)
    program = (
        "import sys, lightning_byoc; print(lightning_byoc.load_model(sys.argv[1]).net[0].bias[0].item())"
    )
    assert (
        float(run(sys.executable, "-c", program, done.model_dir, cwd=tmp_path).stdout)
        == done.weights["net.0.bias"][0]
    )


def test_the_best_weights_are_exported_and_not_the_last(job):
    common = {"recipe": PROBE, "monitor-mode": "max"}
    three, one = (job(common | {"epochs": epochs}).succeed() for epochs in (3, 1))
    assert (three.config["best_step"], three.config["step"]) == (7, 21)
    np.testing.assert_equal(three.weights, one.weights)
    assert three.metrics[-1] == one.metrics[-1]


def test_a_monitor_that_is_never_logged_is_refused(job):
    assert "monitor is 'val/acc', but the recipe logs:" in job({"recipe": PROBE, "monitor": "val/acc"}).fail()


def test_all_that_a_checkpoint_restores_reaches_load_model_predict_and_the_endpoint(job):
    # The loss falls, so by its maximum the first epoch is the best, with an offset of 100.
    done = job(
        case("Calibrated", "ScaledData", names="{1: (2, 3)}", epochs=2, monitor_mode="max"), 2
    ).succeed()
    model = load_model(done.model_dir)
    assert (model.offset, model.table, model.names) == (100, {0: ("cat", Path("a"))}, {1: (2, 3)})
    predictions = job({"task": "predict"}, channels={"model": done.model_dir}).succeed().predictions
    assert [record["prediction"] for record in predictions] == [100.5] * 3
    with serving(done.model_dir) as endpoint:
        assert endpoint.predict([[0, 0, 0, 0]]) == [100.5]


def test_task_test_repeats_the_best_score_of_an_averaged_model(job, tmp_path):
    (validation,) = listing(tmp_path, range(60, 83))
    done = job(case("AveragedAndUnfrozen", epochs=3), 2, {"validation": validation}).succeed()
    again = job({"task": "test"}, 1, {"model": done.model_dir, "test": validation}).succeed()
    assert again.metrics[0]["test_loss"] == pytest.approx(done.config["best_score"], rel=1e-6)


def test_a_recipes_model_keeps_what_its_hooks_have_set(job):
    assert load_model(job(case("ForgetsItsOffset", epochs=1)).succeed().model_dir).offset == 1


def test_what_cannot_be_saved_is_found_before_the_first_step(job):
    refused = job(case("SavesAGenerator"))
    assert "checkpoint['rates'] holds a generator" in refused.fail() and not refused.seen("train")


def test_the_default_monitor_gets_one_warning_if_it_is_never_logged(job):
    (warning,) = job(case("OtherName", epochs=2)).succeed().warnings
    assert "monitor is 'val_loss', but the recipe logs: loss/val, train/sample, train_loss." in warning
