"""`byoc tune`."""

import csv
import json
import os
import re
import signal

import pytest

from lightning_byoc.client import tune
from lightning_byoc.client.request import Request
from lightning_byoc.client.search_space import read_space
from lightning_byoc.sagemaker.failure import JobError
from support import PROBE, wait_until
from support.warm import byoc, start_byoc

pytestmark = pytest.mark.slow


def test_a_search_survives_a_failed_trial_and_an_interruption(tmp_path):
    flags = ["tune", "--recipe", PROBE, "--epochs", 2, "--range", "dropout=0.01:0.5:log"]
    flags += ["--choice", "optimizer=sgd,absent", "--trials", 4, "--output-dir", tmp_path]
    first = start_byoc(*flags)
    wait_until(lambda: (tmp_path / "trial-3/log.txt").exists() or not first.is_alive())
    os.kill(first.pid, signal.SIGINT)
    first.join()
    assert first.exitcode == 143
    before = {row["trial"]: row for row in csv.DictReader((tmp_path / "trials.csv").open())}
    assert before["3"]["status"] == "stopped"
    shown = byoc(*flags).stdout
    rows = list(csv.DictReader((tmp_path / "trials.csv").open()))
    assert sorted(row["trial"] for row in rows) == list("1234")
    assert {(row["optimizer"], row["status"]) for row in rows} == {("sgd", "completed"), ("absent", "failed")}
    assert len({row["dropout"] for row in rows}) == 4
    for row in rows:
        earlier = before.get(row["trial"], row | {"status": "stopped"})
        assert row["dropout"] == earlier["dropout"]
        assert (f"Trial {row['trial']}," in shown) == (earlier["status"] == "stopped")
    best = json.loads((tmp_path / "best.json").read_text())
    log = (tmp_path / f"trial-{best['trial']}/log.txt").read_text()
    assert best["Train Loss"] == float(re.findall(r"train_loss=(\S+)", log)[-1])
    assert best["Train Loss"] == min(float(row["Train Loss"]) for row in rows if row["Train Loss"])
    assert best["hyperparameters"] == {"dropout": float(rows[0]["dropout"]), "optimizer": "sgd"}
    assert (tmp_path / "trials.png").read_bytes().startswith(b"\x89PNG")
    assert "holds a search that differs in epochs" in byoc(*flags, "--epochs", 3, status=1).stderr


def test_the_recipe_decides_whether_a_range_is_whole():
    request = Request(1, {"train": "s3://any"}, frozenset(), {}, None, {})
    space = read_space(["epochs=1:3", "learning-rate=1:3"], [], request)
    assert [type(kind).__name__ for kind in space.values()] == ["IntDistribution", "FloatDistribution"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "nothing to search"),
        (["--range", "learning-rate=0.1"], "--range takes"),
        (["--range", "learning-rate=0:1:log"], "more than 0"),
        (["--range", "learning-rte=0.1:1"], "Did you mean 'learning-rate'"),
        (["--choice", "batch-size=a,b"], "'batch-size' cannot be 'a'"),
        (["--choice", "batch-size=8,16", "--batch_size", "4"], "given a second time"),
    ],
)
def test_a_search_that_cannot_work_does_not_start(tmp_path, flags, words):
    with pytest.raises(JobError, match=words):
        tune.main([*flags, "--output-dir", str(tmp_path)])
    assert not any(tmp_path.iterdir())


def test_trials_are_ranked_by_any_logged_value_and_an_unknown_one_ends_the_search(tmp_path):
    flags = ["tune", "--recipe", PROBE, "--epochs", 1, "--range", "samples=10:99", "--output-dir", tmp_path]
    refusal = byoc(*flags, "--trials", 9, "--parallel", 1, "--tune-objective", "accuracy", status=1).stderr
    assert "logged only:" in refusal and "train/sample" in refusal and not (tmp_path / "trial-2").exists()
    byoc(*flags, "--trials", 2, "--tune-objective", "train/sample", "--tune-maximize")
    best, rows = (
        json.loads((tmp_path / "best.json").read_text()),
        [*csv.DictReader((tmp_path / "trials.csv").open())],
    )
    most = max(int(row["samples"]) for row in rows)
    assert best["hyperparameters"] == {"samples": most} and best["train/sample"] == pytest.approx(
        (most - 1) / 2
    )
    assert "2 run(s)" in byoc("report", tmp_path, "--output", tmp_path / "trials.html").stdout
