"""The metric lines that a job prints, and the regexes that SageMaker reads them with."""

import re
from collections.abc import Mapping

OBJECTIVE = "Train Loss"
_METRICS = {
    OBJECTIVE: "train_loss",
    "Validation Loss": "val_loss",
    "Test Loss": "test_loss",
    "Samples Per Second": "samples_per_second",
}


def metric_definitions(*extra: str) -> list[dict[str, str]]:
    """`metric_definitions` for an estimator or tuner. `extra` names more of what a recipe logs."""
    metrics = _METRICS | {name: printed_name(name) for name in extra}
    return [
        {"Name": title, "Regex": rf"(?:^|\s){re.escape(name)}=(-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?)"}
        for title, name in metrics.items()
    ]


def captured(line: str, *extra: str) -> dict[str, float]:
    """What SageMaker would record from one line of the log."""
    matches = {metric["Name"]: re.search(metric["Regex"], line) for metric in metric_definitions(*extra)}
    return {title: float(match[1]) for title, match in matches.items() if match}


def resuming_line(step: int, checkpoint: str) -> str:
    return f"Resuming from step {step}, in {checkpoint}."


def resumed_step(line: str) -> int | None:
    match = re.match(r"Resuming from step (\d+), in ", line)
    return int(match[1]) if match else None


def printed_name(name: str) -> str:
    """A name that is one word in a log line, and no formula in a spreadsheet."""
    return re.sub(r"[\s=\x00-\x1f]|^[-+@]", "_", name)


def printed_value(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def metric_line(metrics: Mapping[str, float]) -> str:
    return " ".join(f"{printed_name(name)}={printed_value(value)}" for name, value in metrics.items())
