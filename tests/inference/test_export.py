"""What a job leaves opens in a fresh process, and what earlier releases left still opens."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch

from lightning_byoc import load_model
from lightning_byoc.contract.failure import JobError
from support import PROBE, RECIPES, REPOSITORY, SAMPLE, run

FORMAT_1 = REPOSITORY / "tests" / "formats" / "1"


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


def test_a_format_1_model_opens():
    assert load_model(FORMAT_1 / "model")(torch.ones(1, 4)).item() == pytest.approx(-0.459568, abs=1e-5)


def test_a_format_1_checkpoint_continues(job):
    hyperparameters = {"recipe": PROBE, "epochs": 3, "optimizer": "adam", "dropout": 0.2, "scheduler": "step"}
    made = job(hyperparameters)
    shutil.copytree(FORMAT_1 / "checkpoints", made.hosts[0].checkpoints, dirs_exist_ok=True)
    assert "Resuming from step 10," in made.succeed().log
    assert made.metrics == [pytest.approx(row, rel=1e-4) for row in job(hyperparameters).succeed().metrics]


def test_a_newer_or_broken_model_is_refused_with_the_reason(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "model", tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"cut")
    with pytest.raises(JobError, match=r"model\.safetensors cannot be read"):
        load_model(folder)
    (folder / "config.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(JobError, match="this model has format 99"):
        load_model(folder)
