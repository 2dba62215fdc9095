"""Scripts of each style run unedited. A stock Trainer, in a process of its own, gives the right values."""

import csv
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from shapes import Points, Regressor, points

from lightning_byoc import load_model
from support import SCRIPTS
from support.jobs import assert_same_result, script
from support.server import serving

pytestmark = pytest.mark.slow
FEATURES = torch.arange(32.0).sin().view(16, 2)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/points.json").write_text(json.dumps(FEATURES.tolist()))
    return tmp_path / "data"


def test_a_plain_script_gives_the_stock_result_on_every_host(job, data, tmp_path):
    arguments = ["--accelerator=cpu", "--batch-size=8", "--rate=0.2", "--shift=0.25"]
    subprocess.run([sys.executable, SCRIPTS / "plain.py", *arguments], cwd=tmp_path, check=True)
    stock = json.loads((tmp_path / "results.json").read_text())

    done = job(script("plain.py --rate={lr} --shift 0.25", lr=0.2), 2, {"data": data}).succeed()
    assert "accelerator='cpu' (was 'gpu'), num_nodes=2 (was 1)" in done.log and not done.warnings
    for file in (done.data_dir / "results.json", done.hosts[1].root / "output/data/127.0.0.2/results.json"):
        results = json.loads(file.read_text())
        assert results["test"] == [pytest.approx(it, abs=1e-6) for it in stock["test"]]
        for key in ("last", "best", "predictions"):
            np.testing.assert_allclose(results[key], stock[key], atol=1e-6)
    assert stock["last"] != stock["best"]

    # Loading must neither train nor look for the data.
    shutil.rmtree(data)
    assert load_model(done.model_dir)(FEATURES).flatten().tolist() == pytest.approx(
        stock["predictions"], abs=1e-6
    )
    with serving(done.model_dir) as endpoint:
        np.testing.assert_allclose(
            np.ravel(endpoint.predict(FEATURES.tolist())), stock["predictions"], atol=1e-6
        )


def test_lightning_cli_reads_its_own_configuration_and_its_model_predicts(job):
    command = "command_line.py fit --model.rate 0.05 --trainer.max_epochs 9 --trainer.logger false"
    done = job(script(command, epochs=2), 2).succeed()
    torch.manual_seed(0)
    model = Regressor(rate=0.05)
    optimizer = model.configure_optimizers()
    for features, targets in [*Points(8).train_dataloader()] * 2:
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(features), targets).backward()
        optimizer.step()
    torch.testing.assert_close(load_file(done.model_dir / "model.safetensors"), model.state_dict())
    assert (done.data_dir / "config.yaml").is_file()

    scored = job({"task": "predict"}, channels={"model": done.model_dir}).succeed()
    expected = model(points(6, 1).tensors[0]).tolist()
    np.testing.assert_allclose([it["prediction"] for it in scored.predictions], expected, atol=1e-6)


def test_a_hydra_module_finds_its_best_checkpoint_after_a_restart(job):
    hyperparameters = script("-m project.train model.optimizer.lr=0.02")
    undisturbed = job(hyperparameters, 2).succeed()
    # The best checkpoint is that of step 8, and Hydra names another folder in each attempt.
    resumed = job(hyperparameters, 2, variables={"STOP_AT": "10"}).interrupt().restarted(job).succeed()
    assert_same_result(resumed, undisturbed)
    assert resumed.config["best_step"] == 8 and not resumed.warnings

    features, targets = points(6, 1).tensors
    model = load_model(resumed.model_dir)
    assert model.configure_optimizers().defaults["lr"] == 0.02
    error = (model(features) - targets).abs().mean().item()
    assert float((resumed.data_dir / "error.txt").read_text()) == pytest.approx(error)


def test_a_loggers_table_goes_on_after_a_restart(job):
    logger = "--trainer.logger CSVLogger --trainer.logger.save_dir logs --trainer.log_every_n_steps 1"
    hyperparameters = script(f"command_line.py fit {logger}", epochs=3)
    done = job(hyperparameters, 2, variables={"STOP_AT": "6"}).interrupt().restarted(job).succeed()
    with next(done.data_dir.glob("logs/**/metrics.csv")).open() as file:
        assert [int(row["step"]) for row in csv.DictReader(file) if row["step_loss"]] == list(range(12))


def test_the_real_exception_is_the_reason_though_hydra_catches_it(job):
    reason = job(script("-m project.train model.net.in_features=5"), 2).fail()
    assert "RuntimeError: mat1 and mat2 shapes cannot be multiplied" in reason.splitlines()[0]
    assert "refuses its arguments: unrecognized arguments: --wrong" in job(script("plain.py --wrong")).fail()


def test_other_arguments_are_another_run_but_more_epochs_are_not(job):
    command = "command_line.py fit --trainer.max_epochs={length} --model.rate {rate}"
    first = job(script(command, length=1, rate=0.1)).succeed()
    longer = first.restarted(job, hyperparameters=script(command, length=2, rate=0.1)).succeed()
    assert "Resuming from step 8" in longer.log and longer.config["step"] == 16
    reason = first.restarted(job, hyperparameters=script(command, length=2, rate=0.2)).fail()
    assert "model.rate was '0.1' and is now '0.2'" in reason
