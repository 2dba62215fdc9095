"""How fast training goes, and how soon it starts."""

import csv
import gzip
import itertools
import statistics
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from harness import CONTENDERS, NO_GPU, REHEARSE, TRAIN, Bench, Log, launch

from support import free_port

PLAIN, STOCK = CONTENDERS / "plain_lightning.py", CONTENDERS / "stock_trainer.py"
EPOCHS = 3
# Tells the container's epoch lines from those that a script prints.
OURS = " train_loss"


def steps(log: Log, ending: str = "") -> dict[str, float]:
    """Between the first and last epoch lines: start-up is left out, and validation and checkpoints count."""
    times, counts = log.times(rf"epoch=\d+ step=\d+{ending}"), log.values(r"epoch=\d+ step")
    return {
        "steps/s": (max(counts) - min(counts)) / (times[-1] - times[0]),
        "test_loss": log.values("test_loss")[-1],
    }


def ours(bench: Bench, hosts: int) -> dict[str, float]:
    flags = ["--channel", f"train={bench.mnist}", "--epochs", EPOCHS, "--processes-per-host", 1]
    if hosts == 1:
        return steps(launch(*TRAIN, *flags))
    return steps(launch(*REHEARSE, "--hosts", hosts, *flags, variables=NO_GPU))


def peer(bench: Bench, script: Path, hosts: int) -> dict[str, float]:
    if hosts == 1:
        return steps(launch(script, bench.mnist, EPOCHS))
    rendezvous = NO_GPU | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with ThreadPoolExecutor() as pool:
        host = partial(pool.submit, launch, script, bench.mnist, EPOCHS, hosts)
        logs = [host(variables=rendezvous | {"NODE_RANK": str(rank)}) for rank in range(hosts)]
    return steps(logs[0].result())


def same_recipe(bench: Bench) -> None:
    for hosts in (1, 2):
        bench.compare(
            f"The same recipe on {hosts} host(s), one thread each",
            {
                "stock Trainer": partial(peer, bench, STOCK, hosts),
                "lightning-byoc": partial(ours, bench, hosts),
            },
        )


def script(bench: Bench) -> None:
    def as_script(hosts: int) -> dict[str, float]:
        flags = ["--hosts", hosts, "--processes-per-host", 1, "--channel", f"train={bench.mnist}"]
        flags += ["--find-unused-parameters", "false"]  # as the recipe's DEFAULTS have it
        command = ["--source-dir", CONTENDERS, "--", STOCK.name, "{train_dir}", EPOCHS]
        return steps(launch(*REHEARSE, *flags, *command, variables=NO_GPU), OURS)

    def as_recipe(hosts: int) -> dict[str, float]:
        flags = ["--hosts", hosts, "--processes-per-host", 1, "--channel", f"train={bench.mnist}"]
        return steps(launch(*REHEARSE, *flags, "--epochs", EPOCHS, variables=NO_GPU), OURS)

    for hosts in (1, 2):
        bench.compare(
            f"The same classes on {hosts} host(s), one thread each",
            {"as a recipe": partial(as_recipe, hosts), "in a script": partial(as_script, hosts)},
        )


def against_the_plain_script(hosts: int, bench: Bench) -> None:
    bench.compare(
        f"The plain script and the built-in recipe on {hosts} host(s), one thread each",
        {"plain script": partial(peer, bench, PLAIN, hosts), "lightning-byoc": partial(ours, bench, hosts)},
    )


def measuring(bench: Bench) -> None:
    def cost() -> dict[str, float]:
        flags = ["--recipe", CONTENDERS / "half_measured.py", "--channel", f"train={bench.mnist}"]
        log = launch(*TRAIN, *flags, "--epochs", 5, "--processes-per-host", 1)
        return {
            "steps slowed by, %": 100 * log.values("slowdown")[0],
            "supervisor, % of a core": 100 * log.values("supervisor")[0],
        }

    bench.compare("Steps that the report measures, against steps that it does not", {"lightning-byoc": cost})


def start_up(bench: Bench) -> None:
    def seconds(until: str, *command: Any) -> dict[str, float]:
        return {"seconds": launch(*command, variables=NO_GPU, until=until).lines[-1][0]}

    # Its first line about a step comes only after that step's checkpoint and validation.
    command = [*TRAIN, "--channel", f"train={bench.mnist}", "--processes-per-host", 4, "--max-steps", 1]
    bench.compare(
        "Launch to the first step, 4 processes",
        {
            "plain Lightning": partial(seconds, "first step", PLAIN, bench.mnist, 1, 1, 4),
            "lightning-byoc": partial(seconds, "train_loss=", *command),
        },
    )


def checkpoint(bench: Bench) -> None:
    def stall(*command: Any) -> dict[str, float]:
        """The checkpoint follows step 6. Writing behind training may still slow the steps after it."""
        log = launch(*command, until="step=11 ")
        lengths = [after - before for before, after in itertools.pairwise(log.times("gap="))]
        usual = statistics.median(lengths[1:5])
        return {"stalled, s": log.values("gap")[6], "lost over 6 steps, s": sum(lengths[5:]) - 6 * usual}

    recipe = CONTENDERS / "large_model.py"
    command = [*TRAIN, "--recipe", recipe, "--checkpoint-every-steps", 6, "--processes-per-host", 1]
    bench.compare(
        "A checkpoint of 101M parameters and Adam's state",
        {"Lightning's ModelCheckpoint": partial(stall, recipe), "lightning-byoc": partial(stall, *command)},
    )


def text(bench: Bench) -> None:
    (folder := bench.scratch / "few-reviews").mkdir()
    with gzip.open(bench.reviews / "imdb-train.csv.gz", "rt") as rows, (folder / "a.csv").open("w") as few:
        csv.writer(few).writerows(itertools.islice(csv.reader(rows), 1 + 135))

    def speed(recipe: Any, length: int) -> dict[str, float]:
        flags = [
            "--recipe",
            recipe,
            "--channel",
            f"train={folder}",
            "--max-length",
            length,
            "--batch-size",
            8,
        ]
        flags += ["--pretrained", "sentence-transformers/all-MiniLM-L6-v2", "--processes-per-host", 1]
        log = launch(*TRAIN, *flags, variables={"OMP_NUM_THREADS": ""}, until="train_loss=")
        return {"samples/s": log.values("samples_per_second")[0]}

    for length in (256, 512):
        recipes = {
            "padded to max-length": CONTENDERS / "padded_text.py",
            "text-classifier": "text-classifier",
        }
        bench.compare(
            f"MiniLM on 128 IMDB reviews, max-length {length}",
            {name: partial(speed, recipe, length) for name, recipe in recipes.items()},
        )
