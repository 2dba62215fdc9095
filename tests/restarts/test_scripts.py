"""What a restart brings back, leaves out and names, for the scripts of scripts/restarts.py."""

import json
import re

import pytest
import torch
from shapes import points

import restarts
from lightning_byoc import load_model
from lightning_byoc.checkpoints.file_names import checkpoints_in
from support.jobs import script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def stopped(job, name, hosts=1, step="12", **variables):
    return job(script(f"restarts.py {name}"), hosts, variables={"STOP_AT": step, **variables}).interrupt()


def results_of(job):
    return json.loads((job.data_dir / "results.json").read_text())


def assert_stock_result(job, name):
    torch.testing.assert_close(results_of(job), getattr(restarts, name)(), atol=1e-5, rtol=0)
    assert "Resuming from step" in job.log and not job.warnings


def test_state_that_cannot_be_saved_is_named_at_the_first_checkpoint_and_fails_the_restart(job):
    first = stopped(job, "generator")
    (warning,) = first.warnings
    assert "model.factors (cannot pickle 'generator' object)" in warning and "a restart will fail" in warning
    reason = first.restarted(job).fail()
    assert "model.factors" in reason and "allow-lost-state" in reason
    allowed = script("restarts.py generator", **{"allow-lost-state": True})
    assert first.restarted(job, hyperparameters=allowed).succeed().config["step"] == 24


def test_a_clock_a_lock_and_connections_raise_no_alarm_and_work_after_a_restart(job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = stopped(job, "handles")
    assert not first.warnings
    assert_stock_result(first.restarted(job).succeed(), "handles")


@pytest.mark.parametrize("name", ["cache", "array_cache"])
def test_a_cache_stays_out_of_the_checkpoints(job, name):
    first = stopped(job, name)
    assert checkpoints_in(first.hosts[0].checkpoints)[0].stat().st_size < 200_000
    assert "train_dataloader.dataset.cache" in first.log
    assert_stock_result(first.restarted(job).succeed(), name)


def test_an_object_in_a_checkpoint_is_rebuilt_by_a_restart_and_not_by_opening_the_file(
    job, tmp_path, monkeypatch
):
    first = stopped(job, "stored_objects")
    monkeypatch.setenv("MARKER", str(marker := tmp_path / "was-rebuilt"))
    file = checkpoints_in(first.hosts[0].checkpoints)[0]
    assert torch.load(file, weights_only=True)["global_step"] == 12
    restarts.StoresObjects.load_from_checkpoint(file)
    assert not marker.exists()
    done = first.restarted(job).succeed()
    assert marker.exists()
    assert_stock_result(done, "stored_objects")
    exported, features = load_model(done.model_dir), points(2, 0).tensors[0]
    torch.testing.assert_close(exported(features), exported.net(features - 0.3))


@pytest.mark.parametrize(
    ("name", "rates", "resumed"),
    [("study", "0.2 0.3 0.1", [5, 10]), ("lazy_study", "0.3 0.1 0.2", [])],
)
def test_each_trial_of_a_study_gets_only_its_own_checkpoints(job, name, rates, resumed):
    first = stopped(job, name, step="1/5", RATES="0.1 0.2 0.15")
    done = first.restarted(job, variables={"RATES": rates}).succeed()
    expected = [[rate, (1 - rate) ** 10] for rate in map(float, rates.split())]
    assert results_of(done) == [pytest.approx(it, rel=1e-5) for it in expected]
    assert [int(it) for it in re.findall(r"Resuming from step (\d+)", done.log)] == resumed


def test_a_finished_job_with_weight_averaging_runs_again_to_the_stock_result(job):
    assert_stock_result(job(script("restarts.py averages")).succeed().restarted(job).succeed(), "averages")


def test_a_start_hooks_value_stays_that_of_the_first_weights_when_the_seed_changes(job):
    first = stopped(job, "seeds_from_the_clock")
    (anchor,) = re.findall(r"First weight: (\S+)", first.log)
    log = first.restarted(job).succeed().log
    assert f"Anchor: {anchor}" in log and f"First weight: {anchor}" not in log


def test_each_ranks_own_array_goes_on_with_the_same_ranks_and_is_named_with_others(job):
    first = stopped(job, "counts_by_rank", hosts=2, step="6")
    assert not first.restarted(job).succeed().warnings
    assert (
        "model.totals (each of the 2 earlier ranks had its own values)"
        in first.restarted(job, hosts=1).fail()
    )


def test_a_stream_that_cannot_be_read_again_fails_the_restart_by_name(job):
    assert (
        "train_dataloader (reading it again gives other batches)"
        in stopped(job, "plays").restarted(job).fail()
    )
