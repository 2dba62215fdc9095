"""The flags of a search, for `byoc tune` and `byoc submit-tuning`."""

import argparse
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from lightning_byoc.client.check_request import check
from lightning_byoc.client.request import Request
from lightning_byoc.sagemaker.command import COMMAND_KEY
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.flags import positive
from lightning_byoc.sagemaker.log_lines import OBJECTIVE, metric_definitions
from lightning_byoc.sagemaker.metric_names import mode_by_name
from lightning_byoc.sagemaker.values import canonical

_COMBINATIONS_CHECKED = 100


@dataclass(frozen=True)
class Objective:
    # A logged name, or the title of one of the usual metrics.
    name: str
    maximize: bool

    @classmethod
    def read(cls, options: argparse.Namespace) -> "Objective":
        name = options.tune_objective
        return cls(name, options.tune_maximize or mode_by_name(name) == "max")

    @property
    def extra_metrics(self) -> list[str]:
        return [] if any(it["Name"] == self.name for it in metric_definitions()) else [self.name]


def add_search_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--range", action="append", default=[], metavar="NAME=LOW:HIGH[:log]", help="numbers to search")
    add("--choice", action="append", default=[], metavar="NAME=A,B", help="values to search")
    add("--trials", type=positive, default=10, help="how many in all (default: 10)")
    add("--parallel", type=positive, default=2, help="how many at a time (default: 2)")
    ranks_by = f"the logged value that ranks trials (default: {OBJECTIVE})"
    add("--tune-objective", default=OBJECTIVE, metavar="NAME", help=ranks_by)
    add("--tune-maximize", action="store_true", help="the highest is the best, as for names such as val_acc")


def read_space(
    ranges: Sequence[str], choices: Sequence[str], request: Request
) -> dict[str, BaseDistribution]:
    """A range of integers gives only integers when the recipe takes no fraction there."""
    bounds, listed = list(map(_read_range, ranges)), list(map(_read_choice, choices))
    searched = [name for name, *_ in bounds] + [name for name, _ in listed]
    names = [canonical(name) for name in (*request.hyperparameters, *searched)]
    if not searched:
        raise JobError("there is nothing to search. Add --range NAME=LOW:HIGH[:log] or --choice NAME=A,B.")
    for name in searched:
        if names.count(canonical(name)) > 1:
            raise JobError(f"'{name}' is searched, and is given a second time too.")
    ends = {name: [f"{low:.17g}", f"{high:.17g}"] for name, low, high, _ in bounds}
    accepted = _first_accepted(request, ends | dict(listed))
    integer_ranges = [it.partition("=")[0] for it in ranges if re.search(r"=-?\d+:-?\d+(:log)?$", it)]
    space: dict[str, BaseDistribution] = {}
    for name, low, high, log in bounds:
        is_whole = low.is_integer() and high.is_integer()
        # A script declares no types, so there the way the range is written decides.
        written_so = COMMAND_KEY in request.hyperparameters and name in integer_ranges and high - low > 1
        if is_whole and (written_so or _problem(request, accepted | {name: str(low + 0.5)})):
            space[name] = IntDistribution(int(low), int(high), log)
        else:
            space[name] = FloatDistribution(low, high, log)
    return space | {name: CategoricalDistribution(values) for name, values in listed}


def _read_range(flag: str) -> tuple[str, float, float, bool]:
    name, _, text = flag.partition("=")
    log = text.endswith(":log")
    try:
        low, high = map(float, text.removesuffix(":log").split(":"))
    except ValueError:
        raise JobError(f"--range takes NAME=LOW:HIGH or NAME=LOW:HIGH:log, not {flag!r}.") from None
    if not (0 if log else -math.inf) < low < high < math.inf:
        raise JobError(f"--range {flag}: LOW must be less than HIGH{', and more than 0' if log else ''}.")
    return name, low, high, log


def _read_choice(flag: str) -> tuple[str, list[str]]:
    name, _, text = flag.partition("=")
    values = [value.strip() for value in text.split(",")]
    if not all(values):
        raise JobError(f"--choice takes NAME=A,B,C, not {flag!r}.")
    return name, list(dict.fromkeys(values))


def _first_accepted(request: Request, values: Mapping[str, list[str]]) -> dict[str, str]:
    """One bad value costs a few trials, but a search in which every trial would fail must not start."""
    problems = []
    for combination in itertools.islice(itertools.product(*values.values()), _COMBINATIONS_CHECKED):
        candidate = dict(zip(values, combination, strict=True))
        if not (problem := _problem(request, candidate)):
            return candidate
        problems.append(problem)
    raise problems[0]


def _problem(request: Request, values: Mapping[str, str]) -> JobError | None:
    try:
        check(request, values)
    except JobError as error:
        return error
    return None
