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

from harness import NO_GPU, TRAIN, Bench, launch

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
