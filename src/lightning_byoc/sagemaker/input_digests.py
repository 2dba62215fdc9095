"""Checksums of a job's channels and source files, to tell whether a finished job's inputs have changed."""

import itertools
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from lightning_byoc.sagemaker.command import named_arguments
from lightning_byoc.sagemaker.job import SOURCE_CHANNEL, V3_DRIVERS_CHANNEL, Channel, Job
from lightning_byoc.sagemaker.settings import Settings
from lightning_byoc.sagemaker.values import unquote

# By what they describe. None stands for a channel with too many files to list.
Digests = dict[str, int | None]

CHANNEL, JOB = "the channel ", "the job's name"
# Reading all of a large channel would cost every job minutes. FastFile asks S3 for each file.
_LISTED_FILES, _READ_FILES, _READ_BYTES = 100_000, 1000, 2**30
_STREAMED_SHARE = 0.02
_PIECES, _PIECE_BYTES = 256, 2**20
# Python files are compared one by one, as far as the job uses them.
_NOT_DATA = (".py", ".pyc", ".md", ".rst", ".ipynb", ".sh", ".log")


def input_digests(job: Job, settings: Settings) -> Digests:
    digests: Digests = {JOB: None if job.on_laptop or job.name == "local" else _crc(job.name)}
    for name, channel in job.channels.items():
        if name not in (SOURCE_CHANNEL, V3_DRIVERS_CHANNEL, settings.resume_from, "test", "predict"):
            digests |= _of_channel(name, channel)
    sizes = dict(_sizes(job.source_dir, follows_links=False)) if job.has_source else {}
    sizes = {name: size for name, size in sizes.items() if Path(name).suffix not in ("", *_NOT_DATA)}
    digests |= _of_contents(job.source_dir, sizes, "", 1)
    # A file that is added to a folder of its kind is new data.
    for file in (it for it in map(Path, sizes) if it.parent.name):
        kind = str(file.with_name(f"*{file.suffix}"))
        digests[kind] = (digests.get(kind) or 0) + _crc(file)
    # These may differ on a restart, but another folder of data is other data.
    given = {name: unquote(text) for name, text in job.hyperparameters.items()}
    given |= named_arguments(job.command.expanded(given)) if job.command else {}
    return digests | {
        name: _crc(it) for name, it in given.items() if re.search(r"(data|train)[\w-]*-dir$", name)
    }


def _of_channel(name: str, channel: Channel) -> Digests:
    share = _STREAMED_SHARE if channel.streamed else 1
    most = int(_LISTED_FILES * share)
    sizes = dict(itertools.islice(_sizes(channel.folder, follows_links=True), most))
    # A sum, so that the shards of several hosts can be added up.
    listing = sum(map(_crc, sizes.items())) if len(sizes) < most else None
    return {f"{CHANNEL}'{name}'": listing} | _of_contents(channel.folder, sizes, f"{name}/", share)


def _sizes(folder: Path, follows_links: bool) -> Iterator[tuple[str, int]]:
    for parent, folders, names in os.walk(folder, followlinks=follows_links):
        folders[:] = sorted(it for it in folders if not it.startswith((".", "__pycache__")))
        for file in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            with suppress(OSError):  # whoever reads it will report that
                if file.is_file():
                    yield file.relative_to(folder).as_posix(), file.stat().st_size


def _of_contents(folder: Path, sizes: dict[str, int], prefix: str, share: float) -> Digests:
    """Of files from all over the folder. Of a very large one, evenly spread pieces are read."""
    digests: Digests = {}
    room = _READ_BYTES * share
    for name in sorted(sizes, key=_crc)[: int(_READ_FILES * share)]:
        if (cost := min(sizes[name], _PIECES * _PIECE_BYTES)) > room:
            continue
        room -= cost
        with suppress(OSError), (folder / name).open("rb") as file:
            crc = sizes[name] % 2**32
            for start in range(0, sizes[name], max(_PIECE_BYTES, -(-sizes[name] // _PIECES))):
                file.seek(start)
                crc = zlib.crc32(file.read(_PIECE_BYTES), crc)
            digests[prefix + name] = crc
    return digests


def _crc(value: object) -> int:
    return zlib.crc32(os.fsencode(str(value)))
