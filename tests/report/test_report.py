"""A job's report: where the time went, what to change, and nothing of the user's that runs or leaks."""

import shutil
import time

import pytest

from lightning_byoc import load_model
from lightning_byoc.report.page import records_in
from lightning_byoc.sagemaker.secret_values import masked, masked_hyperparameters
from support import PROBE, RECIPES, in_archive
from support.jobs import fault
from support.warm import byoc

WASTEFUL = {"recipe": RECIPES / "wasteful.py", "epochs": 3}
HOSTILE = "</script><script>document.title='taken'</script><img src=//127.0.0.1:9/x>"


def record(job, host=0):
    (run,) = records_in((job.hosts[host].root / "output/data/report.html").read_bytes())
    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("planted", "words"),
    [
        ({}, "No part of this job wasted much time."),
        ({"starved-rank": 1}, "went to waiting for data on 127.0.0.2. Raise num_workers"),
        ({"slow-rank": 1}, "went to waiting for 127.0.0.2, a slow host."),
        ({"slow-rank": 0, "strategy": "fsdp"}, "went to waiting for 127.0.0.1, a slow host."),
        ({"checkpoint-every-steps": 1, "ballast": 4 * 10**6}, "went to checkpoints. Save less often"),
    ],
    ids=["healthy", "slow loader", "slow host", "slow host under fsdp", "frequent checkpoints"],
)
def test_it_names_the_planted_waste_and_the_log_ends_with_the_same_words(job, planted, words):
    done = job(WASTEFUL | planted, 2).succeed()
    last_line = done.hosts[0].log.splitlines()[-1]
    assert words in last_line and f"<h1>{last_line}</h1>" in (done.data_dir / "report.html").read_text()
    assert [(it.samples, it.memory_mb > 100) for it in record(done).hosts] == [(300, True)] * 2


@pytest.mark.slow
def test_the_parts_add_up_to_the_wall_time(job):
    made, launched = job(WASTEFUL | {"starved-rank": 0}, cold=True), time.monotonic()
    made.start().wait_for("Training on")
    first_line = time.monotonic()
    made.wait_for("test_loss=")
    last_metric = time.monotonic()
    assert made.wait() == [0]
    seconds = record(made).seconds
    # Bounds from outside, which hold however long a busy machine takes to start and end a process.
    assert last_metric - first_line < sum(seconds.values()) < time.monotonic() - launched
    # The recipe sleeps for these, so they are lower bounds on any machine.
    assert seconds["Waiting for data"] >= 150 * 0.06 and seconds["Computing"] >= 150 * 0.02


@pytest.mark.slow
def test_it_lists_the_restarts_of_every_attempt_with_their_lost_steps(job):
    healing = WASTEFUL | {"worker-restarts": 1, "checkpoint-every-steps": 20}
    first = job(healing, 2, variables=fault("stop", step=10)).interrupt()
    assert record(first).outcome == "stopped"
    second = first.restarted(job, variables=fault("sigkill", step=35, rank=1)).succeed()
    run = record(second)
    assert [(it.reached, it.steps_lost) for it in run.restarts] == [(11, 0), (35, 10)]
    assert "SIGKILL" in run.restarts[1].cause and run.seconds["Lost work"] >= 10 * 0.02
    assert [step for step, _ in run.curves["val_loss"]] == [25, 50, 75]
    assert not any(second.hosts[0].checkpoints.glob("attempts-*"))


@pytest.mark.slow
def test_a_job_that_fails_at_once_or_loses_its_first_host_still_leaves_one(job):
    made = job({"recipe": PROBE, "epochs": "many"})
    assert made.fail() == record(made).failure
    lost = job({"recipe": PROBE}, 2, variables=fault("die", step=9)).interrupt()
    assert record(lost, host=1).failure.startswith("127.0.0.1: died")


@pytest.mark.slow
def test_a_secret_is_in_no_log_report_or_export_and_may_change_on_resume(job):
    secret = "hf_" + "aB3" * 10
    first = job(WASTEFUL | {"epochs": 1, "hf-token": secret}).succeed()
    files = [it for folder in (first.model_dir, first.data_dir) for it in folder.rglob("*") if it.is_file()]
    assert secret not in first.log and [it for it in files if secret.encode() in it.read_bytes()] == []
    assert load_model(first.model_dir).hf_token is None
    assert load_model(first.model_dir, hf_token="new").hf_token == "new"
    rotated = WASTEFUL | {"epochs": 2, "hf-token": "another"}
    assert "Resuming from step 50," in first.restarted(job, hyperparameters=rotated).succeed().log


def test_what_counts_as_a_secret():
    kept = {
        "pad_token": "[PAD]",
        "max-tokens": "512",
        "tokenizer": "bert",
        "sort_key": "age",
        "eos_token": "end",
    }
    hidden = ["HF_TOKEN", "model.api_key", "db-password", "awsSecretAccessKey", "token", "client_secret"]
    assert masked(kept | dict.fromkeys(hidden, "abc")) == kept | dict.fromkeys(hidden, "***")
    given = {
        "lightning-command": "t.py --api-key abc --lr 1 logger.password=abc",
        "db": '{"password": "abc"}',
    }
    assert "abc" not in str(shown := masked_hyperparameters(given)) and "--lr 1" in shown["lightning-command"]


@pytest.mark.slow
def test_a_browser_shows_a_report_and_a_comparison_with_no_error_and_no_request(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    flags = ["--recipe", WASTEFUL["recipe"], "--epochs", 2, "--note", HOSTILE, "--checkpoint-every-steps", 10]
    byoc("rehearse", *flags, "--fault", "spot-no-warning@48", "--output-dir", tmp_path / "a")
    byoc("rehearse", *flags, "--output-dir", tmp_path / "b")
    byoc("report", tmp_path / "a/output.tar.gz", tmp_path / "b", "--output", tmp_path / "both.html")
    assert (tmp_path / "a/report.html").read_bytes() == in_archive(
        tmp_path / "a/output.tar.gz", "report.html"
    )
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        for file, words, lines in (
            ("a/report.html", "interrupted without warning", 1),
            ("both.html", "2 runs", 2),
        ):
            page, events = browser.new_page(), []
            for kind in ("console", "pageerror", "request", "dialog"):
                page.on(kind, lambda event, events=events: events.append(getattr(event, "url", event)))
            page.goto((tmp_path / file).as_uri())
            assert events == [(tmp_path / file).as_uri()]
            assert HOSTILE in page.inner_text("body") and words in page.inner_text("body")
            assert page.locator("img").count() == 0
            assert page.locator('svg[aria-label="val_loss"] polyline').count() == lines
        browser.close()
