"""Find the first place where two rehearsals of one job differ."""

import csv
import itertools
import json
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import deserialize

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.model_folder import BESIDE_OWN, WEIGHTS


class Difference(NamedTuple):
    description: str
    is_in_data: bool = False


def last_step(run: Path) -> int:
    if not (trace := _trace(run)):
        raise JobError("the job trained no step, so there is nothing to verify.")
    return int(trace[-1]["step"])


def first_difference(expected: Path, actual: Path) -> Difference | None:
    return next(_differences(expected, actual), None)


def _differences(expected: Path, actual: Path) -> Iterator[Difference]:
    reference, records = {(it["step"], it["rank"]): it for it in _trace(expected)}, _trace(actual)
    other_data = False
    # A step that was trained twice is compared twice.
    for step, group in itertools.groupby(records, lambda it: it["step"]):
        pairs = [(reference[step, it["rank"]], it) for it in group if (step, it["rank"]) in reference]
        other_data |= any(then["batch"] != now["batch"] for then, now in pairs)
        for then, now in pairs:
            for name in _unequal(then["tensors"], now["tensors"]):
                where = f"at step {step}, in the tensor '{name}'"
                yield Difference(f"The first difference is {where}.", other_data)
    if (steps := last_step(expected)) != last_step(actual):
        yield Difference(f"One run ended at step {steps}, and the other at step {last_step(actual)}.")
    for then, now in itertools.zip_longest(_metrics(expected), _metrics(actual), fillvalue={}):
        for name in _unequal(then, now):
            where = f"at step {then['step']}" if then.get("step") else "after training"
            values = f"{then.get(name) or 'missing'} in one run and {now.get(name) or 'missing'} in the other"
            where += f", in the metric '{name}'"
            yield Difference(f"The first difference is {where}: {values}.", other_data)
    for name in _unequal(_weights(expected), _weights(actual)):
        yield Difference(f"Every step agrees, but the exported tensor '{name}' differs.")


def _unequal(first: dict[str, Any], second: dict[str, Any]) -> list[str]:
    return [name for name in first | second if first.get(name) != second.get(name)]


def _trace(run: Path) -> list[dict[str, Any]]:
    lines = [line for file in sorted(run.glob("trace/*")) for line in file.read_text("utf-8").splitlines()]
    # A kill may have cut a line short.
    return sorted((json.loads(line) for line in lines if line.endswith("}}")), key=lambda it: it["step"])


def _metrics(run: Path) -> list[dict[str, str]]:
    table = _member(run / "output.tar.gz", f"{BESIDE_OWN}/metrics.csv", "metrics.csv")
    return list(csv.DictReader(table.decode().splitlines()))


def _weights(run: Path) -> dict[str, Any]:
    return dict(deserialize(_member(run / "model.tar.gz", f"{BESIDE_OWN}/{WEIGHTS}", WEIGHTS)))


def _member(archive: Path, *names: str) -> bytes:
    with tarfile.open(archive) as tar:
        file = tar.extractfile(next(name for name in names if name in tar.getnames()))
        assert file
        return file.read()
