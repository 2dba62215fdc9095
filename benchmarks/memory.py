"""How memory and time grow with the data."""

import csv
import gzip
import itertools
import struct
import time
import tracemalloc
from functools import partial
from pathlib import Path
from typing import Any

from harness import CONTENDERS, NO_GPU, REHEARSE, TRAIN, Bench, launch

from lightning_byoc.recipes.text_files import TextFiles
from support.texts import make_encoder


def peak(*flags: Any) -> dict[str, float]:
    return {"peak MB": launch(*TRAIN, *flags, variables=NO_GPU, memory=True).peak_mb}


def digits(bench: Bench) -> None:
    pixels = (bench.mnist / "MNIST/raw/train-images-idx3-ubyte").read_bytes()[16:]
    folders = {f"{60000 * times:,} digits": bench.scratch / f"digits-{times}" for times in (1, 10)}
    for times, folder in zip((1, 10), folders.values(), strict=True):
        folder.mkdir()
        content = struct.pack(">IIII", 0x803, 60000 * times, 28, 28) + pixels * times
        (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(content, 1))
    added = f"The larger set has {9 * len(pixels) / 1e6:.0f} MB more"
    for processes in (1, 4):
        flags = ["--epochs", 1, "--batch-size", 1024, "--processes-per-host", processes]
        bench.compare(
            f"An epoch in {processes} process(es). {added}",
            {name: partial(peak, "--channel", f"train={it}", *flags) for name, it in folders.items()},
        )
    launch(*TRAIN, "--max-steps", 1, "--output-dir", bench.scratch / "autoencoder")
    _compare_predictions(bench, bench.scratch / "autoencoder", folders)


def texts(bench: Bench) -> None:
    folders = {f"{count:,} reviews": bench.scratch / f"reviews-{count}" for count in (2000, 20000)}
    for count, folder in zip((2000, 20000), folders.values(), strict=True):
        folder.mkdir()
        with (
            gzip.open(bench.reviews / "imdb-train.csv.gz", "rt") as rows,
            (folder / "a.csv").open("w") as part,
        ):
            csv.writer(part).writerows(itertools.islice(csv.reader(rows), 1 + count))

    def load(folder: Path) -> dict[str, float]:
        began = time.perf_counter()
        TextFiles(folder, "text", "label").read("train", known={})
        seconds = time.perf_counter() - began
        tracemalloc.start()
        TextFiles(folder, "text", "label").read("train", known={})
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return {"seconds": seconds, "peak MB": most / 1e6}

    bench.compare("Loading text", {name: partial(load, folder) for name, folder in folders.items()})
    flags = ["--recipe", "text-classifier", "--pretrained", make_encoder(bench.scratch / "encoder")]
    flags += ["--channel", f"train={bench.scratch / 'reviews-2000'}", "--max-length", 16, "--max-steps", 1]
    launch(*TRAIN, *flags, "--output-dir", bench.scratch / "classifier")
    _compare_predictions(bench, bench.scratch / "classifier", folders)


def _compare_predictions(bench: Bench, run: Path, folders: dict[str, Path]) -> None:
    flags = ["--task", "predict", "--channel", f"model={run / 'model'}", "--channel"]
    bench.compare(
        "Predicting", {name: partial(peak, *flags, f"predict={it}") for name, it in folders.items()}
    )


def watching(bench: Bench) -> None:
    def fit(launcher: list[Any], *arguments: Any) -> dict[str, float]:
        log = launch(*launcher, *arguments, variables=NO_GPU)
        names = ("records_mb", "added_mb", "fit_seconds", "watching")
        records, added, seconds, watching = (log.values(name)[-1] for name in names)
        return {
            "MB of records": records,
            "MB added by the fit": added,
            "seconds of the fit": seconds,
            "% of them watching": 100 * watching / seconds,
        }

    script = CONTENDERS / "many_records.py"
    for kind, count in itertools.product(("dicts", "objects"), (100_000, 1_000_000)):
        arguments = count, kind, 2
        bench.compare(
            f"Two epochs over {count:,} {kind}, beside a mapped file of 10 GB",
            {
                "stock Trainer": partial(fit, [script], *arguments),
                "job": partial(fit, [*REHEARSE, "--source-dir", CONTENDERS, "--", script.name], *arguments),
            },
        )
