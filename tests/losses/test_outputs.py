"""What a script makes is delivered, however it ends. tests/scripts/writers.py holds the scripts."""

import csv
import gzip
import re
import sqlite3
from contextlib import closing

import lightning as L
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from shapes import Points, Regressor

from support import SCRIPTS, in_archive
from support.jobs import script
from support.warm import byoc

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def assert_stock_model(job, batch_size):
    torch.manual_seed(0)
    L.Trainer(max_epochs=2, accelerator="cpu", barebones=True).fit(model := Regressor(), Points(batch_size))
    torch.testing.assert_close(load_file(job.model_dir / "model.safetensors"), model.state_dict())


@pytest.mark.parametrize(("ending", "status"), [("success", 0), ("typo", 1), ("stop", 143)])
def test_every_hosts_files_and_the_model_arrive(job, tmp_path, ending, status):
    data, elsewhere = [tmp_path / "data-0", tmp_path / "data-1"], tmp_path / "elsewhere"
    for folder in (*data, elsewhere):
        folder.mkdir()
    made = job(script(f"writers.py everywhere {ending} {elsewhere} {{output_dir}}"), 2, {"data": data})
    assert made.start().wait() == [status] * 2
    assert_stock_model(made, 4)  # with a sharded channel, each host trains on all that it loads
    assert made.config["finished"] == (ending == "success")
    for rank, host in enumerate(made.hosts):
        folder = host.root / "output/data" / (host.name if rank else "")
        assert torch.load(folder / f"absolute-path{elsewhere}/saved-{rank}.pt") == str(rank)
        texts = {name: name for name in ("new.txt", "project/config.yaml", "data/added.txt")}
        texts |= {"parent-folder/runs/scores.txt": "../runs/scores.txt", "data/copied.txt": "new.txt"}
        texts |= {"buffered.log": "never flushed", "metrics.csv": "the script's own"}
        assert {name: (folder / name).read_text() for name in texts} == {
            name: f"{text} by {rank}" for name, text in texts.items()
        }
        assert not [*folder.rglob("key"), *folder.rglob("shapes.py")]
    assert "train_loss" in (made.data_dir / "lightning-byoc/metrics.csv").read_text()


def test_an_error_in_a_hook_after_all_training_still_delivers_the_model(job):
    made = job(script("writers.py fails_in_its_last_hook"))
    assert "ZeroDivisionError" in made.fail() and (made.data_dir / "at-exit.txt").exists()
    assert_stock_model(made, 4)


def test_a_file_that_cannot_be_kept_fails_the_job_by_name(job):
    made = job(script("writers.py blocks_its_output {output_dir}"))
    assert re.search(r"could not be kept: .*results\.txt", made.fail())


def test_a_file_of_over_a_gigabyte_is_kept_and_is_in_no_checkpoint(job):
    done = job(script("writers.py large")).succeed()
    table = np.memmap(done.data_dir / "embeddings.bin", np.uint8, "r")
    assert (len(table), table[-1]) == (2**30 + 1, 7)
    assert sum(file.stat().st_size for file in done.hosts[0].checkpoints.rglob("*")) < 2**20


def test_files_that_are_held_open_go_on_after_a_restart(job):
    stopped = job(script("writers.py holds_files_open {output_dir}"), variables={"STOP_AT": "5"}).interrupt()
    folder, steps = stopped.restarted(job).succeed().data_dir, list(range(1, 17))
    assert (folder / "steps.log").read_text().split() == ["started", *map(str, steps)]
    assert np.fromfile(folder / "steps.bin", np.int64).tolist() == steps
    with closing(sqlite3.connect(folder / "steps.db")) as database:
        assert [step for (step,) in database.execute("select * from steps")] == steps
    rows = csv.DictReader((folder / "logs/lightning_logs/version_0/metrics.csv").read_text().splitlines())
    assert [int(row["step"]) + 1 for row in rows if row["step_loss"]] == steps
    # A compressed stream cannot be continued, so its first part is a file of its own.
    with gzip.open(folder / "steps.until-step-5.gz") as first, gzip.open(folder / "steps.gz") as rest:
        assert (first.read(10) + rest.read()).split() == [b"%d" % step for step in steps]


def test_files_that_are_named_by_the_time_go_on_under_their_new_names(job):
    first = job(script("writers.py names_files_by_the_time"), variables={"STOP_AT": "11"}).interrupt()
    folder = first.restarted(job, variables={"STOP_AT": "10"}).interrupt().restarted(job).succeed().data_dir
    (run,), (log,) = (folder / "runs").iterdir(), folder.glob("log-*")
    names = sorted(str(file.relative_to(run)) for file in run.rglob("*.txt"))
    assert names == ["0.txt", "1.txt", "later/0.txt", "later/1.txt"]
    assert log.read_text().split() == ["started", "0", "1", "0", "1"]


def test_the_files_of_a_host_that_the_cluster_has_lost_are_in_the_output(job):
    stopped = job(script("scribbler.py 0 4"), 2, variables={"STOP": "a train_batch_start 0 2"}).interrupt()
    done = stopped.restarted(job, hosts=1).succeed()
    assert "a train_batch_end 0 3" in (done.data_dir / "127.0.0.2/held.log").read_text()


@pytest.mark.parametrize("folder", ["{checkpoint_dir}", "/opt/ml/checkpoints"])
def test_a_scripts_checkpoints_stay_in_the_synced_folder_and_each_host_reads_its_own(tmp_path, folder):
    flags = ["--hosts", 2, "--checkpoint-dir", tmp_path / "s3", "--output-dir", tmp_path / "out"]
    shown = byoc(
        "rehearse", *flags, "--", "writers.py", "saves_in_the_synced_folder", folder, cwd=SCRIPTS
    ).stdout
    assert sorted(re.findall(r"Rank (\d) reads .*/(algo-\d)/checkpoints/best.ckpt of step 8", shown)) == [
        ("0", "algo-1"),
        ("1", "algo-2"),
    ]
    assert {"best.ckpt", "last.ckpt"} <= {file.name for file in (tmp_path / "s3").iterdir()}
    assert "both wrote" not in shown


def test_a_rehearsal_changes_no_input_and_names_no_model_that_it_lacks(tmp_path):
    (tmp_path / "data").mkdir()
    with (large := tmp_path / "data/large.bin").open("wb") as file:
        file.truncate(257 * 2**20)
    flags = ["--channel", f"data={large.parent}", "--output-dir", tmp_path / "out"]
    shown = byoc("rehearse", *flags, "--", "writers.py", "edits_its_data", cwd=SCRIPTS, status=1).stdout
    assert not np.fromfile(large, np.uint8, 6).any()
    assert in_archive(tmp_path / "out/output.tar.gz", "data/large.bin").startswith(b"edited")
    assert "model.tar.gz" not in shown and not (tmp_path / "out/model.tar.gz").exists()


def test_a_channel_that_the_disk_cannot_hold_is_refused_before_any_copy(tmp_path):
    with (tmp_path / "huge.bin").open("wb") as file:
        file.truncate(2**43)
    flags = ["--channel", f"train={tmp_path}", "--output-dir", tmp_path / "out"]
    assert "copies of the channels need 8796.1 GB" in byoc("rehearse", *flags, status=1).stderr
