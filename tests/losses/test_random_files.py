"""Whatever a script does to its files, and wherever it is interrupted, each host ends with stock's files."""

import os
import random

import pytest
import scribbler

from support.jobs import script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
# A longer campaign sets more.
SEEDS = int(os.environ.get("BYOC_TEST_SEEDS", "2"))


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def stock_files(seed, rank, folder, monkeypatch):
    (folder / "project").mkdir(parents=True)
    monkeypatch.chdir(folder / "project")
    scribbler.scribble(seed, 8, rank).held.close()
    beside = {f"parent-folder/runs/{name}": text for name, text in contents(folder / "runs").items()}
    return contents(folder / "project") | beside


# With seed 33, an epoch's start hook removes a file whose folder is gone by the time of the restart.
@pytest.mark.parametrize("seed", range(33, 33 + SEEDS))
def test_the_output_is_that_of_an_undisturbed_run(job, seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    asked = {"checkpoint-every-steps": draw.randint(1, 3), "worker-restarts": 1}
    attempt = job(script(f"scribbler.py {seed} 4", **asked), 2)
    kinds = draw.sample(["STOP", "LOSE_HOST", "KILL_WORKER"], 3)
    # Apart, because a stop may take effect a batch later.
    for kind, step in zip(kinds, sorted(draw.sample(range(draw.randrange(3), 23, 3), 3)), strict=True):
        attempt.variables[kind] = f"{'ab'[step // 12]} train_batch_start {step % 12 // 4} {step % 12}"
        if kind != "KILL_WORKER":  # which the job heals by itself
            attempt = attempt.interrupt().restarted(job)
    attempt.succeed()
    for rank, host in enumerate(attempt.hosts):
        folder = host.root / "output/data" / (host.name if rank else "")
        for name in ("report.html", "loss.png", "metrics.csv"):
            (folder / name).unlink(missing_ok=True)
        assert contents(folder) == stock_files(seed, rank, tmp_path / f"stock-{rank}", monkeypatch)
