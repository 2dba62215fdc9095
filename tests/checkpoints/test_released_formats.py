"""Checkpoints and models that an earlier release wrote still open. tests/formats holds them."""

import csv
import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from lightning_byoc import load_model
from lightning_byoc.sagemaker.failure import JobError
from support import PROBE, REPOSITORY
from support.server import serving

FORMAT_1 = REPOSITORY / "tests" / "formats" / "1"
TWO_HOSTS = FORMAT_1 / "two-hosts"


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


def test_a_checkpoint_from_two_hosts_ends_as_the_release_that_wrote_it_did(job):
    made = job({"recipe": TWO_HOSTS / "curve.py"}, 2)
    shutil.copytree(TWO_HOSTS / "checkpoints", made.hosts[1].checkpoints, dirs_exist_ok=True)
    assert "Resuming from step 15," in made.succeed().log
    with (TWO_HOSTS / "metrics.csv").open() as file:
        expected = [{name: float(text) for name, text in row.items()} for row in csv.DictReader(file)]
    assert made.metrics == [pytest.approx(row, rel=1e-5) for row in expected]
    for name, weights in load_file(TWO_HOSTS / "model/model.safetensors").items():
        np.testing.assert_allclose(made.weights[name], weights, atol=1e-6)


def test_a_format_1_model_predicts_and_serves_what_it_did(job):
    lines = (TWO_HOSTS / "predictions.jsonl").read_text().splitlines()
    expected = [json.loads(line)["prediction"] for line in lines]
    done = job({"task": "predict"}, channels={"model": TWO_HOSTS / "model"}).succeed()
    np.testing.assert_allclose([record["prediction"] for record in done.predictions], expected, atol=1e-6)
    with serving(TWO_HOSTS / "model") as endpoint:
        answers = endpoint.predict(torch.arange(14.0).sin().view(-1, 2).tolist())
    np.testing.assert_allclose(answers, expected, atol=1e-6)


def test_a_format_2_model_opens_with_its_state_and_types():
    model = load_model(FORMAT_1.with_name("2") / "model")
    assert model.labels == {0: "low", 1: "high"}
    assert model.threshold == 0.25
    assert model(torch.ones(1, 2)).item() == pytest.approx(model.layer.weight.sum().item() - 0.25)


@pytest.mark.slow
@pytest.mark.parametrize(("strategy", "hosts"), [("fsdp", 2), ("ddp", 1)])
def test_a_format_2_checkpoint_continues(job, strategy, hosts):
    whole = {"recipe": PROBE, "epochs": 2, "optimizer": "adam", "batch-size": 16}
    made = job(whole | {"strategy": strategy, "batch-size": 16 // hosts}, hosts)
    shutil.copytree(FORMAT_1.with_name("2") / "checkpoints", made.hosts[0].checkpoints, dirs_exist_ok=True)
    assert "Resuming from step 4," in made.succeed().log
    assert made.metrics == [pytest.approx(row, rel=1e-4) for row in job(whole).succeed().metrics]
