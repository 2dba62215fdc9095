"""The folder that the user's code runs in. The channels appear there."""

import os
import shutil
import stat
from dataclasses import replace
from pathlib import Path

from lightning_byoc.runtime.workspace import Workspace, is_in, stamp_of
from lightning_byoc.sagemaker.archives import unless_deleted
from lightning_byoc.sagemaker.job import SOURCE_CHANNEL, Job
from lightning_byoc.sagemaker.log_lines import say


def private_folder(scratch: Path) -> Path:
    return scratch.resolve() / "work"


def with_working_folder(job: Job, scratch: Path) -> Job:
    """The source may be read-only, or the user's own folder, so the code gets a copy."""
    # Deep enough that ../runs, and the like, are still in the private folder.
    folder = private_folder(scratch) / "a/b/c/project"
    folder.mkdir(parents=True, exist_ok=True)
    if job.source_dir.is_dir():  # a model whose class is a library's has no code
        shutil.copytree(
            job.source_dir, folder, False, None, _copy, ignore_dangling_symlinks=True, dirs_exist_ok=True
        )
    for parent, _, _ in os.walk(folder):
        Path(parent).chmod(0o755)
    return replace(job, source_dir=folder)


def _copy(source: str, destination: str) -> None:
    with unless_deleted(Path(source)):
        shutil.copy2(source, destination)
        Path(destination).chmod(Path(source).stat().st_mode | stat.S_IWUSR)


def link_channels(job: Job) -> list[Path]:
    """Return the links that were made."""
    links = []
    for name, channel in job.channels.items():
        place = job.source_dir / name
        if name == SOURCE_CHANNEL or place.resolve() == channel.folder.resolve():
            continue
        # Git keeps an empty data folder only if it holds such a file.
        is_empty = place.is_dir() and {it.name for it in place.iterdir()} <= {".gitkeep", ".gitignore"}
        if job.has_source and is_empty:
            shutil.rmtree(place)
        if os.path.lexists(place):
            say(f"Warning: the source has its own '{name}', so use {{{name}_dir}} for that channel.")
        else:
            place.symlink_to(channel.folder)
            links.append(place)
    return links


def reset(workspace: Workspace, source: Path) -> None:
    """Restarted workers must find the job's own folders as they would on a new instance."""
    # A recipe's model stays until the new workers have a better one.
    folders = [
        workspace.output,
        *[workspace.model] * workspace.runs_script,
        *filter(None, [workspace.private]),
    ]
    for path, stamp in reversed(workspace.changed().items()):
        if not is_in(path, folders) or (path in workspace.at_start and not is_in(path, [workspace.source])):
            continue
        if stamp.kind == stat.S_IFDIR:
            shutil.rmtree(path)
        else:
            path.unlink()
    for path in workspace.at_start if workspace.private else ():
        original = source / os.path.relpath(path, workspace.source)
        if path.is_relative_to(workspace.source) and not os.path.lexists(path) and original.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            _copy(str(original), str(path))
            workspace.at_start[path] = workspace.restorable[path] = stamp_of(path) or workspace.at_start[path]
    workspace.forget_new()
