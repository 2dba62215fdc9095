"""The folder that a user's script runs in: the channels appear there, and what it makes there is kept."""

import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from lightning_byoc.sagemaker.archives import own_files, unless_deleted
from lightning_byoc.sagemaker.job import SOURCE_CHANNEL, Job
from lightning_byoc.sagemaker.log_lines import say

OUTPUT_LIMIT_MB = 1024


def with_working_folder(job: Job, scratch: Path) -> Job:
    """The source may be read-only, or the user's own folder, so the script gets a copy."""
    if not job.has_source or job.source_dir.is_relative_to(scratch / "code"):
        return job
    shutil.copytree(job.source_dir, scratch / "work", ignore_dangling_symlinks=True, copy_function=_copy)
    for parent, _, _ in os.walk(scratch / "work"):
        Path(parent).chmod(0o755)
    return replace(job, source_dir=scratch / "work")


def _copy(source: str, destination: str) -> None:
    with unless_deleted(Path(source)):
        shutil.copy2(source, destination)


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


def collect_outputs(job: Job, before: Collection[Path]) -> None:
    """Copy the new files to output/data. SageMaker merges all hosts' files, so later hosts get a folder."""
    files = own_files(job.source_dir, job.root)
    new = {file: version.size for file, version in files.items() if file not in before}
    room, left_out = OUTPUT_LIMIT_MB * 2**20, []
    for file in sorted(new, key=new.__getitem__):
        name = file.relative_to(job.source_dir)
        if (room := room - new[file]) < 0:
            left_out.append(str(name))
            continue
        destination = job.output_data_dir / name
        if job.cluster.node_rank or destination.exists():
            destination = job.output_data_dir / job.cluster.current_host / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        with unless_deleted(file):
            shutil.copyfile(file, destination)
    if left_out:
        say(
            f"Warning: the script's files pass {OUTPUT_LIMIT_MB} MB, so the largest {len(left_out)} are not "
            f"kept, such as {left_out[-1]}. Write those to {{output_dir}}, which has no limit."
        )


def remove_outputs(job: Job, before: Collection[Path]) -> None:
    """A script that restarts must find its folder as it would on a new instance."""
    for path in sorted(set(job.source_dir.rglob("*")).difference(before), reverse=True):
        if path.is_dir() and not path.is_symlink():
            path.rmdir()
        elif path.parent.resolve().is_relative_to(job.source_dir.resolve()):
            path.unlink(missing_ok=True)
