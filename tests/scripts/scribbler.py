"""Writes, appends, renames and deletes files at random moments. It takes a seed and a batch size."""

import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

import lightning as L
from shapes import Points, Regressor

MOMENTS = ["fit_start", "train_start", "train_epoch_start", "train_batch_start", "train_batch_end"]
MOMENTS += ["validation_end", "train_epoch_end", "train_end"]


class Scribbler:
    def __init__(self, seed, rank):
        self.seed = f"{seed} {rank}"
        # Each rank has a folder of its own, because the hosts are sent each other's files.
        self.notes = Path(f"notes-{rank}")
        self.notes.mkdir()
        Path("../runs").mkdir()
        self.held = Path("held.log").open("w")  # noqa: SIM115
        self.logger = logging.Logger("scribbler")
        self.logger.addHandler(logging.FileHandler("../runs/appended.log"))

    def act(self, moment):
        draw = random.Random(f"{self.seed} {moment}")
        print(moment, file=self.held)
        self.logger.info(moment)
        for number in range(draw.randrange(4)):
            there = sorted(self.notes.rglob("*"))
            files, folders = [it for it in there if it.is_file()], [it for it in there if it.is_dir()]
            new = draw.choice([self.notes, *folders]) / f"{moment} {number}"
            old = draw.choice(files) if files else None
            match draw.choice(
                ["write", "write", "append", "append", "rewrite", "rename", "delete", "folder"]
            ):
                case "append" if old:
                    with old.open("a") as file:
                        print(moment, file=file)
                case "rewrite" if old:
                    old.write_text(old.read_text()[::-1])
                case "rename" if old:
                    old.rename(new)
                case "delete" if old:
                    old.unlink()
                case "folder" if folders and draw.random() < 0.4:
                    shutil.rmtree(draw.choice(folders))
                case "folder":
                    new.mkdir()
                case _:
                    new.write_text(f"{self.seed} {moment}\n")


def interrupt_at(moment):
    """The variables STOP, LOSE_HOST and KILL_WORKER each name a moment. They strike the last rank, once."""
    for kind in ("STOP", "LOSE_HOST", "KILL_WORKER"):
        if os.environ.get(kind) != moment or os.environ["RANK"] != "1":
            continue
        if (struck := Path(os.environ["SAGEMAKER_BASE_DIR"], kind)).exists():
            continue
        struck.touch()
        if kind == "LOSE_HOST":
            os.kill(multiprocessing.parent_process().pid, signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGTERM if kind == "STOP" else signal.SIGKILL)
        time.sleep(0.5)


def scribble(seed, batch_size, rank):
    scribbler = Scribbler(seed, rank)

    def hook(fit, name):
        def act(trainer, *_):
            once = name in ("fit_start", "train_start")
            step = f" {trainer.global_step}" * ("batch" in name)
            scribbler.act(moment := f"{fit} {name}" + f" {trainer.current_epoch}{step}" * (not once))
            interrupt_at(moment)

        return act

    for fit in "ab":
        scribbler.act(f"before {fit}")
        callback = L.pytorch.callbacks.LambdaCallback(**{f"on_{it}": hook(fit, it) for it in MOMENTS})
        quiet = {"logger": False, "enable_checkpointing": False, "num_sanity_val_steps": 0}
        L.Trainer(accelerator="cpu", max_epochs=3, callbacks=callback, **quiet).fit(
            Regressor(), Points(batch_size)
        )
    scribbler.act("after")
    return scribbler


if __name__ == "__main__":
    scribbler = scribble(int(sys.argv[1]), int(sys.argv[2]), int(os.environ["RANK"]))
