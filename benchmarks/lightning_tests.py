"""Run Lightning's own tests under plain Python and inside a job on one rank, and list those that differ."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

PARTS = (
    "loops",
    "trainer/logging_",
    "trainer/optimization",
    "trainer/flags",
    "trainer/test_dataloaders.py",
    "callbacks",
    "checkpointing",
)
SCRIPT = "import sys, pytest\nif __name__ == '__main__':\n    pytest.main(sys.argv[1:])\n"
# Lightning's settings insist on the markers of plugins that the tests can do without.
OPTIONS = ["-o", "addopts=", "-p", "no:cacheprovider", "-q", "-rpfE", "--tb=short", "--timeout=60"]
# Among the callbacks' tests, these start ranks of their own, and time out on a busy machine.
LEFT_OUT = {"callbacks": "spike or ddp or spawn or multiple_devices or distributed"}


def passing(tests: Path, launcher: list[str], log: Path) -> set[str]:
    selection = ["-k", f"not ({LEFT_OUT[tests.name]})"] if tests.name in LEFT_OUT else []
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:
        Path(folder, "run_tests.py").write_text(SCRIPT)
        subprocess.run(
            [sys.executable, *launcher, "run_tests.py", str(tests), *OPTIONS, *selection],
            cwd=folder,
            env=os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdout=output,
            stderr=output,
        )
    return set(re.findall(r"PASSED \S*?(tests_pytorch/.*)", log.read_text(errors="replace")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="Lightning's repository, at the installed version")
    parser.add_argument("--only", nargs="+", default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--logs", type=Path, default=Path(tempfile.gettempdir(), "lightning-tests"))
    options = parser.parse_args()
    if not (tests := options.checkout.resolve() / "tests/tests_pytorch").is_dir():
        parser.error(f"{tests} is missing.")
    options.logs.mkdir(parents=True, exist_ok=True)

    def compare(part: str) -> tuple[set[str], set[str]]:
        log = options.logs / part.replace("/", "-")
        stock = passing(tests / part, [], log.with_suffix(".stock"))
        rehearse = ["-m", "lightning_byoc", "rehearse", "--processes-per-host", "1", "--"]
        ours = passing(tests / part, rehearse, log.with_suffix(".job"))
        print(f"{part}: {len(stock & ours)} of {len(stock)}", flush=True)
        return stock, stock - ours

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        stock, failed = (set().union(*sets) for sets in zip(*pool.map(compare, options.only), strict=True))
    print(*sorted(failed), sep="\n")
    print(f"Of {len(stock)} tests that pass under plain Python, {len(stock - failed)} pass in a job.")
    print(f"The logs are in {options.logs}.")


if __name__ == "__main__":
    main()
