"""Interrupt one job on three hosts at seeded random moments, and compare it with an undisturbed run."""

import argparse
import io
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--interruptions", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--strategy", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--kill-workers", action="store_true", help="leave the hosts running")
    options = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
    from support.chaos import run_chaos, run_worker_kills

    say, logs = partial(print, file=sys.stdout, flush=True), io.StringIO()
    try:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(logs):
            if options.kill_workers:
                run_worker_kills(Path(folder), options.interruptions, options.seed, options.strategy)
            else:
                run_chaos(Path(folder), options.interruptions, options.seed, say, options.strategy)
    except AssertionError:
        print(logs.getvalue()[-5000:])
        raise
    print(f"After {options.interruptions} interruptions, the weights and metrics.csv are bit-identical.")


if __name__ == "__main__":
    main()
