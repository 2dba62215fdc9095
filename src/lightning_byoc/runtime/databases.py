"""An open SQLite database is more than its file, so it is copied through SQLite itself."""

from contextlib import closing, suppress
from pathlib import Path

from lightning_byoc.sagemaker.failure import JobError

_SIDE_FILES = ("-wal", "-shm", "-journal")
_LOCKED_TRIES = 40


def is_database(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"
    return False


def is_in_use(path: Path) -> bool:
    """Whether this is a database whose own file is not all of it."""
    return path.with_name(f"{path.name}-wal").exists() and is_database(path)


def owner_of(path: Path) -> Path | None:
    """The database, if this is one of the files that SQLite keeps beside it."""
    owner = path.with_name(path.name.rpartition("-")[0] or "_") if path.name.endswith(_SIDE_FILES) else None
    return owner if owner and is_database(owner) else None


def copy_database(source: Path, destination: Path) -> None:
    import sqlite3  # Python may have been built without it

    tries = iter(range(_LOCKED_TRIES))

    def give_up_in_the_end(*_: int) -> None:
        if next(tries, None) is None:
            raise sqlite3.OperationalError("it stays locked")

    try:
        with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(destination)) as new:
            old.backup(new, progress=give_up_in_the_end)
    except sqlite3.Error as error:
        raise JobError(f"the database {source} cannot be copied to {destination}: {error}.") from error
