"""The names in a checkpoint folder. A checkpoint is one `.ckpt` file, and a split model adds its shards."""

import re
from pathlib import Path

# The subfolder with the packs, which hold the files of the user's code.
PACKS = "script-files"
_NAME = re.compile(r"checkpoint-(\d+)-step-(\d+)\.(ckpt|shard-\d+)")


def checkpoint_name(sequence: int, step: int) -> str:
    return f"checkpoint-{sequence:06d}-step-{step}.ckpt"


def shard_name(checkpoint: str, rank: int) -> str:
    return f"{Path(checkpoint).stem}.shard-{rank}"


def checkpoint_of(file: Path) -> str:
    """The name of the checkpoint that a file belongs to."""
    return f"{file.stem}.ckpt"


def sequence(name: str) -> int:
    """Counts saves. Steps would not do: after a damaged checkpoint, a job saves the same step again."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else 0


def step_of(name: str) -> int:
    match = _NAME.fullmatch(name)
    return int(match[2]) if match else 0


def packs_in(folder: Path) -> list[Path]:
    return [file for file in folder.glob(f"{PACKS}/*") if re.fullmatch(r"[0-9a-f]{16}(\.zip)?", file.name)]


def checkpoints_in(folder: Path, pattern: str = "*.ckpt") -> list[Path]:
    """Newest first. The pattern `*` adds the shards."""
    files = [file for file in folder.glob(pattern) if sequence(file.name)]
    return sorted(files, key=lambda file: sequence(file.name), reverse=True)


def is_jobs_own(file: Path) -> bool:
    """As opposed to what the user's code saves in the checkpoint folder."""
    return bool(sequence(file.name)) or file.parent.name == PACKS
