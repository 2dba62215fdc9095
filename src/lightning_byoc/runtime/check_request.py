"""How a worker asks its supervisor to have an export loaded in a clean process."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from lightning_byoc.sagemaker.sync import until_complete

# Values for the section `code` of the model's config.json.
Way = dict[str, bool]


@dataclass(frozen=True)
class CheckRequest:
    folder: Path
    is_final: bool
    # The check at the start of training has none, and those of a split model might not fit.
    has_weights: bool
    # With none, there is no check.
    ways: list[Way]
    device: str
    # The paths that the model names, by their names in its `code/`.
    paths: dict[str, str]
    # How many the training set has.
    samples: int

    def send(self, check_folder: Path) -> None:
        with until_complete(_file(check_folder, self.is_final)) as unfinished:
            unfinished.write_text(json.dumps(asdict(self), default=str))

    @classmethod
    def take(cls, check_folder: Path, is_final: bool) -> "CheckRequest | None":
        if not (file := _file(check_folder, is_final)).exists():
            return None
        fields = json.loads(file.read_text())
        file.unlink()
        return cls(**fields | {"folder": Path(fields["folder"])})


def ways_to_load(has_object: bool, is_split: bool) -> list[Way]:
    """The first that gives the trained model is kept. Each runs more of the user's code than the last."""
    imported = {"is_imported": True}
    if not has_object:
        return [{}, imported]
    built = [{"is_built": True}, imported | {"is_built": True}, imported | {"has_object": False}]
    return [{}, imported, *([] if is_split else built)]


def _file(check_folder: Path, is_final: bool) -> Path:
    return check_folder / ("final-check.json" if is_final else "early-check.json")


@dataclass(frozen=True)
class Attempt:
    way: Way
    # The job's files that join the export, by their names in `code/`. With None, all can be seen.
    files: dict[str, Path] | None
    # In place of the model, the endpoint's handlers are started.
    starts_handlers: bool = False

    def applied_to(self, config: dict[str, Any]) -> dict[str, Any]:
        reads_files = config["code"]["reads_files"] or self.files != {}
        return config | {"code": config["code"] | self.way | {"reads_files": reads_files}}


@dataclass(frozen=True)
class Verdict:
    # The end of a sentence that begins with "the exported model", or None if it is the trained one.
    problem: str | None
    # The job's files that the load has opened.
    opened: dict[str, Path]
