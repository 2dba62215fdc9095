"""Pack what the hosts of a rehearsal leave, without destroying what an earlier one left."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from lightning_byoc.report.page import BESIDE_OWN, REPORT
from lightning_byoc.sagemaker.archives import files_under, pack
from lightning_byoc.sagemaker.failure import JobError

_ARCHIVES = {"model.tar.gz": "model", "output.tar.gz": "output/data"}


def collect_results(roots: Sequence[Path], folder: Path, finished: bool, say: Callable[[str], None]) -> Path:
    """Return the folder that holds this job's archives. `roots` are the hosts' /opt/ml."""
    if not finished and any((folder / name).exists() for name in _ARCHIVES):
        say(f"The job did not finish, so the earlier results in {folder} stay as they are.")
        folder /= "unfinished"
    try:
        folder.mkdir(exist_ok=True)
        for archive, place in _ARCHIVES.items():
            files = _merged([root / place for root in roots], place, say)
            if files:  # a job that tests, predicts or fails early makes no model
                pack(files, folder / archive)
        if report := files.get(BESIDE_OWN) or files.get(REPORT):
            shutil.copyfile(report, folder / REPORT)
    except OSError as error:
        kept = _keep(roots)
        raise JobError(
            f"cannot write to {folder}: {error}. The model and the output are in {kept}"
        ) from error
    return folder


def _merged(folders: list[Path], place: str, say: Callable[[str], None]) -> dict[str, Path]:
    merged: dict[str, Path] = {}
    for files in map(files_under, folders):
        for name in sorted(files.keys() & merged.keys()):
            say(f"Warning: more than one host wrote {place}/{name}. SageMaker would keep only one.")
        merged |= files
    return merged


def _keep(roots: Sequence[Path]) -> Path:
    """The hosts' disks are temporary files too, so moving these needs no free space."""
    kept = Path(tempfile.mkdtemp(prefix="byoc-results-"))
    for root in roots:
        for place in _ARCHIVES.values():
            with suppress(FileNotFoundError):
                if any((root / place).iterdir()):
                    (root / place).rename(kept / f"{root.name}-{place.partition('/')[0]}")
    return kept
