"""A folder or a file of the user's code may have another path in each attempt."""

from collections.abc import Collection, Iterable
from pathlib import Path

from lightning import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from lightning_byoc.runtime.moved_folder import with_moved_folder
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.workspace import Workspace


def model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [it for it in trainer.checkpoint_callbacks if isinstance(it, ModelCheckpoint)]


def relocate(checkpoint: StateDict, callbacks: list[ModelCheckpoint]) -> None:
    """Their saved states name the folders that they had then."""
    for callback in callbacks:
        if state := checkpoint.get("callbacks", {}).get(callback.state_key):
            moved = with_moved_folder(state, state["dirpath"], callback.dirpath)
            checkpoint["callbacks"][callback.state_key] = moved


def named_folders(workspace: Workspace, trainer: Trainer | None) -> dict[str, Path]:
    """Under the same names in every attempt. Only the first host has the Trainer's folders."""
    folders = {"source": workspace.source, "output": workspace.output, "model": workspace.model}
    folders |= {"scratch": workspace.scratch, "checkpoints": workspace.checkpoints}
    folders |= {f"channel {name}": folder for name, folder in workspace.channels.items()}
    if trainer:
        logs = [it.log_dir for it in trainer.loggers if isinstance(it, CSVLogger | TensorBoardLogger)]
        named = [trainer.default_root_dir, *logs, *(it.dirpath for it in model_checkpoints(trainer))]
        local = [Path(it).resolve() for it in named if it and "://" not in str(it)]
        folders |= {f"trainer {number}": folder for number, folder in enumerate(local)}
    return folders


def find_moves(saved: StateDict, folders: dict[str, Path], made: Collection[Path]) -> dict[Path, Path]:
    """Where a checkpoint's folders and files are in this attempt, which has `made` these before its fit."""
    moves = {Path(old): folders[name] for name, old in saved["folders"].items() if name in folders}
    for old, new in list(moves.items()):
        # It may be a folder above a Trainer's that is named by the time.
        while old != new and old.name == new.name and old.parent not in moves:
            old, new = old.parent, new.parent
            moves[old] = new
    # What one attempt made, and the next made under another name, is the same thing.
    now, earlier = _by_kind(made), _by_kind(map(Path, saved["made"]))
    for (folder, suffix), olds in sorted(earlier.items()):
        renamed = [old for old in olds if old not in moves and not moved(old, moves).exists()]
        known = {moved(old, moves) for old in olds}
        news = [new for new in now.get((moved(folder, moves), suffix), ()) if new not in known]
        moves |= dict(zip(renamed, news, strict=True)) if len(renamed) == len(news) else {}
    return moves


def _by_kind(paths: Iterable[Path]) -> dict[tuple[Path, str], list[Path]]:
    kinds: dict[tuple[Path, str], list[Path]] = {}
    for path in sorted(paths):
        kinds.setdefault((path.parent, path.suffix if path.suffix[1:].isalpha() else ""), []).append(path)
    return kinds


def moved(path: str | Path, moves: dict[Path, Path]) -> Path:
    """The innermost folder decides, because the name of a logger's folder often holds the time."""
    path = Path(path)
    old = next((it for it in (path, *path.parents) if it in moves), None)
    return moves[old] / path.relative_to(old) if old else path
