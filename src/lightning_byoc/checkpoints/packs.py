"""Zip archives in the checkpoint folder that hold copies of the user's files. None is ever rewritten."""

import os
import secrets
import stat
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from lightning_byoc.runtime.databases import copy_database, is_database, is_in_use
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.masked_files import copy_masking
from lightning_byoc.sagemaker.sync import until_complete


def write_pack(files: Collection[Path], folder: Path) -> dict[Path, StateDict]:
    """Return what `put_back` needs for each file. One that has been deleted meanwhile is left out."""
    pack = folder / f"{secrets.token_hex(8)}.zip"
    entries: dict[Path, StateDict] = {}
    file = next(iter(files))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with until_complete(pack) as unfinished, zipfile.ZipFile(unfinished, "w") as archive:
            for member, file in enumerate(files):
                with suppress(FileNotFoundError), _opened(file) as source:
                    with archive.open(str(member), "w", force_zip64=True) as destination:
                        copy_masking(source, destination)
                    status = file.stat()
                    entries[file] = {
                        "pack": pack.name,
                        "member": str(member),
                        "mode": stat.S_IMODE(status.st_mode),
                        "modified_at_ns": status.st_mtime_ns,
                    }
    except OSError as error:
        raise JobError(f"{file} cannot be saved with the checkpoint: {error.strerror}.") from error
    return entries


@contextmanager
def _opened(file: Path) -> Iterator[IO[bytes]]:
    if not is_in_use(file):
        with file.open("rb") as source:
            yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        copy_database(file, copy := Path(folder, file.name))
        with copy.open("rb") as source:
            yield source


def packs_of(hosts: Iterable[StateDict]) -> set[str]:
    """The names that these hosts' saved files need."""
    return {entry["pack"] for host in hosts for entry in host["entries"].values() if "pack" in entry}


def put_back(entries: Mapping[Path, StateDict], packs: Mapping[str, Path]) -> None:
    """An entry is a file in a pack, a link or, if it is neither, a folder."""
    with ExitStack() as opened:
        current = None
        for path, entry in sorted(entries.items(), key=lambda it: it[1].get("pack", "")):
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                path.unlink()
            if "link" in entry:
                path.unlink(missing_ok=True)
                path.symlink_to(entry["link"])
            elif "pack" not in entry:
                path.mkdir(exist_ok=True)
            elif "member" not in entry:  # before format 4, a pack was the file itself
                _write(packs[entry["pack"]].open("rb"), path, entry)
            else:
                if current != entry["pack"]:
                    opened.close()
                    archive = opened.enter_context(zipfile.ZipFile(packs[current := entry["pack"]]))
                _write(archive.open(entry["member"]), path, entry)


def _write(source: IO[bytes], path: Path, entry: StateDict) -> None:
    """In place, because the user's code may have opened the file again already."""
    if is_database(path):
        with tempfile.TemporaryDirectory() as folder:
            _write(source, copy := Path(folder, path.name), entry)
            copy_database(copy, path)
        return
    if path.exists():
        path.chmod(0o600)
    with source, path.open("r+b" if path.exists() else "wb") as destination:
        copy_masking(source, destination, unmask=True)
        destination.truncate()
    if "mode" in entry:
        path.chmod(entry["mode"])
        os.utime(path, ns=(entry["modified_at_ns"],) * 2)
