"""The file names through which a container and SageMaker's checkpoint sync keep out of each other's way."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# The sync passes over a file with this ending.
IGNORED = ".sagemaker-ignore"
# It puts these beside a file while, and after, it uploads it.
UPLOADING, UPLOADED = ".sagemaker-uploading", ".sagemaker-uploaded"


def marker(file: Path, suffix: str) -> Path:
    return file.with_name(file.name + suffix)


@contextmanager
def until_complete(file: Path, suffix: str = IGNORED) -> Iterator[Path]:
    """Where to write. The file gets its own name, and replaces an earlier one, only if that succeeds."""
    unfinished = marker(file, suffix)
    try:
        yield unfinished
        unfinished.replace(file)
    finally:
        with suppress(OSError):
            unfinished.unlink()


def remove_with_markers(file: Path) -> None:
    for stale in (file, marker(file, UPLOADING), marker(file, UPLOADED)):
        stale.unlink(missing_ok=True)
