"""The small files that a model's constructor or a data module reads, such as a list of columns."""

import inspect
import re
from contextlib import suppress
from pathlib import Path

from lightning import LightningDataModule, LightningModule

from lightning_byoc.runtime import write_watch
from lightning_byoc.sagemaker.archives import version_of
from lightning_byoc.sagemaker.model_files import count_values
from lightning_byoc.sagemaker.private_files import is_within_secret

_LARGEST_BYTES = 2**18
_MOST_FILES = 64
_NAMES_A_SPLIT = re.compile(r"(?<![a-z])(train|val|dev|test|predict|holdout)", re.IGNORECASE)


class SettingFiles:
    def __init__(self) -> None:
        self._read: set[Path] = set()

    def start(self, folder: Path) -> None:
        self._folder = folder.resolve()
        write_watch.listeners.append(self._note)

    def _note(self, path: Path, use: write_watch.Use) -> None:
        is_code = path.suffix in (".py", ".pyc")
        if use != "read" or is_code or len(self._read) > _MOST_FILES or not path.is_relative_to(self._folder):
            return
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            code = frame.f_code
            if code.co_name in ("__init__", "setup") and code.co_argcount:
                owner = type(frame.f_locals.get(code.co_varnames[0]))
                if issubclass(owner, LightningModule | LightningDataModule):
                    self._read.add(path)

    def that_hold_no_records(self, samples: int) -> dict[str, Path]:
        """Together they have fewer values than the training set has samples."""
        found: dict[str, Path] = {}
        counts: dict[str, int] = {}
        for file in sorted(self._read) if len(self._read) <= _MOST_FILES else ():
            name, version = file.relative_to(self._folder), version_of(file)
            is_private = _NAMES_A_SPLIT.search(str(name)) or is_within_secret(name)
            if version and version.size <= _LARGEST_BYTES and not is_private:
                with suppress(UnicodeDecodeError):
                    if (count := count_values(file)) < samples:
                        found[str(name)], counts[str(name)] = file, count
        return found if sum(counts.values()) < samples else {}


SETTING_FILES = SettingFiles()
