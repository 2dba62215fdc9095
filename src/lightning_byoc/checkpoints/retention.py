"""Which of the job's own checkpoints may go. A deletion reaches S3, perhaps before a newer upload does."""

from pathlib import Path

from lightning_byoc.checkpoints.file_names import (
    PACKS,
    checkpoint_of,
    checkpoints_in,
    packs_in,
    sequence,
    step_of,
)
from lightning_byoc.checkpoints.latest import Found
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.sync import IGNORED, UPLOADED, UPLOADING, marker, remove_with_markers

KEEP = 3


class Retention:
    def __init__(self, folder: Path, found: Found) -> None:
        self._folder = folder
        self._skipped = set(found.skipped)
        # Oldest first.
        self._usable = [name for name in reversed(found.names) if name not in found.skipped]
        # Until this attempt has a checkpoint in S3, the one that it went on from is the best there.
        self._fallbacks = set(self._usable[-1:])
        self._earlier_packs = {file.name for file in packs_in(folder)}
        # For each checkpoint of this attempt, the files that this rank has written, and all hosts' packs.
        self._written: dict[str, list[Path]] = {}
        self._packs: dict[str, set[str]] = {}

    def make_way_for(self, name: str, files: list[str], packs: set[str], ranks: DistContext) -> None:
        """Every rank must call this, once it has written all of its part of the last checkpoint."""
        uploaded = {
            it
            for it, paths in self._written.items()
            if all(marker(path, UPLOADED).exists() for path in paths)
        }
        # Workers that were restarted find the markers of those before them.
        marked = {it for it in self._usable if marker(self._folder / it, UPLOADED).exists()}
        everyones_uploaded, everyones_marked, everyones_packs = zip(
            *ranks.gather((uploaded, marked, packs)), strict=True
        )
        if safe := max(uploaded.intersection(*everyones_uploaded), key=sequence, default=None):
            self._fallbacks = {safe}
            # One that could not be used may yet be completed, so it stays until the job has got as far.
            self._skipped = {it for it in self._skipped if step_of(it) > step_of(safe)}
        else:
            self._fallbacks |= {*sorted(everyones_marked[0] - self._written.keys(), key=sequence)[-1:]}
        new_packs = [self._folder / PACKS / it for it in packs - self._earlier_packs]
        self._written[name] = [*(self._folder / it for it in files), *new_packs]
        self._packs[name] = set().union(*everyones_packs)
        self._usable.append(name)
        self._usable = [it for it in self._usable if it in self._fallbacks or it in self._usable[-KEEP:]]
        self._written = {it: paths for it, paths in self._written.items() if it in self._usable}
        self._packs = {it: self._packs[it] for it in self._written}
        if ranks.local_rank == 0:
            self._prune({*self._usable, *self._skipped}, sequence(name))

    def _prune(self, kept: set[str], newest: int) -> None:
        needed = set().union(*self._packs.values())
        if not kept <= self._packs.keys():  # only an earlier attempt's own file says which packs it needs
            needed |= self._earlier_packs
        unwanted = [file for file in checkpoints_in(self._folder, "*") if checkpoint_of(file) not in kept]
        for file in (*unwanted, *(it for it in packs_in(self._folder) if it.name not in needed)):
            is_uploading = marker(file, UPLOADING).exists() and not marker(file, UPLOADED).exists()
            if not is_uploading:
                remove_with_markers(file)
        for abandoned in self._folder.glob(f"checkpoint-*{IGNORED}"):
            if 0 < sequence(abandoned.name.removesuffix(IGNORED)) < newest:
                abandoned.unlink(missing_ok=True)
