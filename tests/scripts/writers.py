"""Scripts that leave files in many places. The first argument names the one to run."""

import atexit
import gzip
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import lightning as L
import numpy as np
import torch
from cases import fit
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

RANK = os.environ.get("RANK")


def everywhere(ending, elsewhere, output):
    """Then it ends in the way that it is told."""
    log = Path("buffered.log").open("w")  # noqa: SIM115
    log.write(f"never flushed by {RANK}")
    fit(enable_checkpointing=False)
    for name in ("new.txt", "project/config.yaml", "../runs/scores.txt", "data/added.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(f"{name} by {RANK}")
    subprocess.run(["cp", "new.txt", "data/copied.txt"], check=True)
    Path(output, "metrics.csv").write_text(f"the script's own by {RANK}")
    torch.save(RANK, Path(elsewhere, f"saved-{RANK}.pt"))
    Path(elsewhere, ".tool").mkdir(exist_ok=True)
    Path(elsewhere, ".tool/key").write_text("no result")
    torch.distributed.barrier()
    if ending == "typo" and RANK == "1":
        torch.histogam()
    if ending == "stop":
        os.kill(os.getpid(), signal.SIGTERM)
        fit(max_epochs=1)
    if ending != "success":
        torch.distributed.barrier()
        time.sleep(60)
    return log


def fails_in_its_last_hook():
    atexit.register(Path("at-exit.txt").write_text, "")
    fit(callbacks=LambdaCallback(on_fit_end=lambda *_: 1 / 0))


def blocks_its_output(output):
    fit()
    Path("results.txt").write_text("")
    atexit.register(Path(output).write_text, "a file in the folder's place")
    atexit.register(shutil.rmtree, output)


def large():
    np.memmap("embeddings.bin", np.uint8, "w+", shape=(2**30 + 1,))[-1] = 7
    fit()


def saves_in_the_synced_folder(folder):
    best = ModelCheckpoint(folder, "best", monitor="score", save_last=True)
    fit(callbacks=best)
    time.sleep(0.5)  # the sync sees every host's files
    step = torch.load(best.best_model_path, weights_only=False)["global_step"]
    print(f"Rank {RANK} reads {best.best_model_path} of step {step}")


def holds_files_open(output):
    table = np.memmap("steps.bin", np.int64, "w+", shape=(16,))
    database = sqlite3.connect("steps.db")
    database.execute("pragma journal_mode=wal")
    database.execute("create table if not exists steps (step)")

    def note(trainer, *_):
        table[trainer.global_step - 1] = trainer.global_step
        database.execute("insert into steps values (?)", [trainer.global_step])
        for file in (packed, log):
            print(trainer.global_step, file=file)

    with gzip.open("steps.gz", "wt") as packed, Path(output, "steps.log").open("a") as log:
        print("started", file=log)
        fit(callbacks=LambdaCallback(on_train_batch_end=note), logger=CSVLogger("logs"), log_every_n_steps=1)
    database.commit()
    database.close()


def names_files_by_the_time():
    (run := Path("runs", str(time.time_ns()))).mkdir(parents=True)
    (log := Path(f"log-{time.time_ns()}.txt")).write_text("started\n")

    def note(trainer, _):
        (run / f"{trainer.current_epoch}.txt").write_text(str(trainer.current_epoch))
        with log.open("a") as file:
            print(trainer.current_epoch, file=file)

    for _ in range(2):
        fit(callbacks=LambdaCallback(on_train_epoch_end=note), enable_checkpointing=False)
        run /= "later"
        run.mkdir()


def edits_its_data():
    with Path("data/large.bin").open("r+b") as file:
        file.write(b"edited")
    L.Trainer(logger=False)


if __name__ == "__main__":
    kept_open = globals()[sys.argv[1]](*sys.argv[2:])
