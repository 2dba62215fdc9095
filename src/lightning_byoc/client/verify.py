"""`byoc verify`: rehearse a job undisturbed and then with interruptions, and compare the two."""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from lightning_byoc.client.compare_runs import first_difference, last_step
from lightning_byoc.client.faults import Fault
from lightning_byoc.client.rehearse import read_rehearsal
from lightning_byoc.client.request import Request
from lightning_byoc.client.simulated_job import Interrupts, Rehearsal, Result
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import TRACE_VARIABLE
from lightning_byoc.sagemaker.values import by_canonical_name

_SHORT_RUN = {"epochs": "2", "trainer.limit-train-batches": "8"}
_SHORT_SCORING = {f"trainer.limit-{split}-batches": "3" for split in ("val", "test", "predict")}
_LENGTHS = {"epochs", "max-steps", "trainer.limit-train-batches", "trainer.max-epochs", "trainer.max-steps"}


def main(arguments: Sequence[str]) -> int:
    description = "Check that spot interruptions do not change a job's weights or metrics."
    request, faults, options = read_rehearsal("verify", description, arguments)
    given = by_canonical_name(request.hyperparameters)
    if given.get("task", "fit") != "fit":
        raise JobError("only training resumes, so there is nothing to verify for this task.")
    if not (faults or given.keys() & _LENGTHS):
        shorter = _SHORT_RUN | {key: it for key, it in _SHORT_SCORING.items() if key not in given}
        print(f"Shortening the run with {' '.join(f'--{key} {it}' for key, it in shorter.items())}")
        request = replace(request, hyperparameters={**request.hyperparameters, **shorter})
    folder = options.output_dir
    rehearse = partial(_rehearse, request, Interrupts(), options.checkpoint_dir)

    rehearse(folder / "undisturbed", [])
    faults = faults or _spread_faults(last_step(folder / "undisturbed"), request.host_names)
    result = rehearse(folder / "interrupted", faults)
    if not result.interruptions:
        raise JobError(
            "the job ended before any fault struck, so nothing was verified. Give an earlier --fault."
        )
    difference = first_difference(folder / "undisturbed", folder / "interrupted")
    if not difference:
        count = len(result.interruptions)
        print(f"Verified: after {count} interruption(s), weights and metrics are identical.")
        return 0

    rehearse(folder / "repeated", [])
    if unsteady := first_difference(folder / "undisturbed", folder / "repeated"):
        difference = unsteady
        cause = (
            "the run differs even when undisturbed. Look for a seed that comes from the clock, a generator "
            "with no seed, the order of a folder's listing, or GPU kernels that are not deterministic."
        )
    else:
        cause = _likely_cause(folder / "interrupted", difference.is_in_data)
    print(f"Not verified. {difference.description}\nLikely cause: {cause}\nThe runs are in {folder}")
    return 1


def _rehearse(
    request: Request, interrupts: Interrupts, start: Path | None, folder: Path, faults: list[Fault]
) -> Result:
    how = f"with {', '.join(it.text for it in faults)}" if faults else "undisturbed"
    print(f"Rehearsing {how}.", flush=True)
    for part in ("trace", "checkpoints"):
        shutil.rmtree(folder / part, ignore_errors=True)
    (folder / "trace").mkdir(parents=True)
    if start:  # each run gets a copy, or the second would find the first one's work done
        shutil.copytree(start, folder / "checkpoints")
    with (folder / "log.txt").open("w", encoding="utf-8") as log:
        say = partial(print, file=log, flush=True)
        rehearsal = Rehearsal(request, folder, say, interrupts, folder / "checkpoints")
        result = rehearsal.run(faults, {TRACE_VARIABLE: str(folder / "trace")})
    if result.failure:
        raise JobError(f"the {folder.name} run failed. Its log is {folder / 'log.txt'}.\n{result.failure}")
    if result.status:
        sys.exit(result.status)
    return result


def _spread_faults(steps: int, hosts: list[str]) -> list[Fault]:
    """In a short run, these fall within the first epoch, at its end, and within the second."""
    due = {3 * steps // 4: "spot-no-warning", steps // 2: "spot", max(1, steps // 4): "spot"}
    return [Fault.read(f"{kind}@{step}", hosts) for step, kind in sorted(due.items()) if step]


def _likely_cause(folder: Path, is_in_data: bool) -> str:
    for line in (folder / "log.txt").read_text(encoding="utf-8").splitlines():
        if "a restart loses" in line:
            return line.partition("Warning: ")[2]
    if is_in_data:
        return (
            "the data is different after a restart. Look for a dataset, a transform or a collate function "
            "that keeps state of its own, such as a counter or its own random generator."
        )
    return (
        "state that no checkpoint holds, such as a global variable, a class attribute or a closure. "
        "Keep it in an attribute of the model, the data module or a callback."
    )
