"""Measure the container beside its peers. docs/benchmarks.md explains each measure."""

import argparse
import gzip
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import REPOSITORY, Bench

sys.path.append(str(REPOSITORY / "tests"))

import cluster
import endpoint
import large_jobs
import memory
import speed

MEASURES = {
    "same-recipe": speed.same_recipe,
    "script": speed.script,
    "one-host": partial(speed.against_the_plain_script, 1),
    "two-hosts": partial(speed.against_the_plain_script, 2),
    "measuring": speed.measuring,
    "start-up": speed.start_up,
    "checkpoint": speed.checkpoint,
    "text": speed.text,
    "digit-memory": memory.digits,
    "text-memory": memory.texts,
    "watching": memory.watching,
    "split": large_jobs.host_memory,
    "healing": large_jobs.healing,
    "feeding": cluster.feeding,
    "scale": cluster.scale,
    "faults": cluster.faults,
    "endpoint": endpoint.endpoint,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="holds mnist/*-ubyte.gz and reviews/imdb-train.csv.gz")
    parser.add_argument(
        "--only", nargs="+", choices=MEASURES, default=MEASURES, metavar="MEASURE", help=", ".join(MEASURES)
    )
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    import torch

    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"torch {torch.__version__}, on {device}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        (raw := Path(scratch, "mnist/MNIST/raw")).mkdir(parents=True)
        for packed in options.data.glob("mnist/*-ubyte.gz"):
            (raw / packed.stem).write_bytes(gzip.decompress(packed.read_bytes()))
        if not any(raw.iterdir()):
            parser.error(f"{options.data / 'mnist'} holds no *-ubyte.gz files.")
        bench = Bench(raw.parents[1], options.data.resolve() / "reviews", Path(scratch), options.rounds)
        for name in options.only:
            MEASURES[name](bench)


if __name__ == "__main__":
    main()
