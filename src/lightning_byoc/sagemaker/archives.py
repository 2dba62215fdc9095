"""The tar.gz archives in which SageMaker moves source code, models and outputs."""

import os
import stat
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.log_lines import say
from lightning_byoc.sagemaker.sync import until_complete

# An archive may unpack to this size, or to this many times its own.
_ALWAYS_UNPACKED_GB, _MOST_GROWTH = 2, 100
_BYTES_PER_FILE = 4096


class Version(NamedTuple):
    """Tells a file from what it was before."""

    size: int
    changed_at_ns: int


def version_of(file: Path) -> Version | None:
    """None for anything but a file, and for one that has been deleted meanwhile."""
    with suppress(OSError):
        if stat.S_ISREG((status := file.stat()).st_mode):
            return Version(status.st_size, status.st_mtime_ns)
    return None


def files_under(folder: Path, keep: Callable[[Path], bool] = lambda _: True) -> dict[str, Path]:
    """By their S3-style keys, in order. Links are followed, as an upload would, but not in circles."""
    files = {folder.name: folder} if folder.is_file() else {}
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent)
        above = {path.resolve() for path in (here, *here.parents)} if folders else set()
        folders[:] = [name for name in folders if keep(here / name) and (here / name).resolve() not in above]
        for path in (here / name for name in names):
            if keep(path) and path.is_file():
                files[path.relative_to(folder).as_posix()] = path
    return dict(sorted(files.items()))


def channel_files(folder: Path) -> dict[str, Path]:
    """A broken link is refused, because the job would get less data than its user thinks."""

    def keep(path: Path) -> bool:
        if path.is_symlink() and not path.exists():
            raise JobError(f"{path} links to {path.readlink()}, which does not exist.")
        return True

    return files_under(folder, keep)


def own_files(folder: Path, skipped: Path | None = None) -> dict[Path, Version]:
    """The files that are really in the folder: no linked folder is entered, and neither is `skipped`."""
    files: dict[Path, Version] = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__" and Path(parent, name) != skipped]
        files |= {Path(parent, name): it for name in names if (it := version_of(Path(parent, name)))}
    return files


@contextmanager
def unless_deleted(file: Path) -> Iterator[None]:
    """The user's code, or a tool, may delete a file between its listing and its use."""
    try:
        yield
    except FileNotFoundError:
        if file.exists():
            raise
        say(f"Warning: {file} was deleted meanwhile, and is passed over.")


def pack(files: Mapping[str, Path], archive: Path) -> None:
    """An earlier archive is replaced only by a complete one."""
    # Weights barely compress, so a higher level only costs time.
    create = partial(tarfile.open, mode="w:gz", compresslevel=1, dereference=True)
    with until_complete(archive, ".partial") as unfinished, create(unfinished) as tar:
        for name, path in files.items():
            with unless_deleted(path):
                tar.add(path, name)


def unpack(archive: Path, folder: Path) -> None:
    """The `data` filter refuses anything that would reach outside the folder."""
    room = max(_ALWAYS_UNPACKED_GB * 2**30, _MOST_GROWTH * archive.stat().st_size)
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if (room := room - member.size - _BYTES_PER_FILE) < 0:
                    raise JobError(
                        f"{archive.name} would unpack to over {_ALWAYS_UNPACKED_GB} GB and over "
                        f"{_MOST_GROWTH} times its size, which is the limit."
                    )
                tar.extract(member, folder, set_attrs=not member.isdir(), filter="data")
            # tarfile takes a damaged header for the end, and gzip checks its checksum only at its own end.
            assert tar.fileobj
            for rest in iter(partial(tar.fileobj.read, 2**20), b""):
                if rest.strip(b"\0"):
                    raise tarfile.ReadError("a file's header is damaged")
    except (tarfile.TarError, OSError, EOFError, KeyError, RecursionError, zlib.error) as error:
        raise JobError(f"{archive.name} cannot be unpacked: {error}") from error
