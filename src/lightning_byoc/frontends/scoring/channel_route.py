"""Lead the scored channel to where a model's data module, or the model itself, reads its data."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from typing import Any

from lightning import Callback

from lightning_byoc.runtime import write_watch
from lightning_byoc.sagemaker.archives import files_under
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.scoring import MODEL_CHANNEL, scored_channel
from lightning_byoc.snapshot.parts import ABSENT


class ChannelRoute(Callback):
    """As a callback, it refuses the first batch unless that can have come from the channel."""

    def __init__(self, job: Job, task: str, owner: type, prefix: str, names: list[str]) -> None:
        """`owner` is the class that makes the loader, with the `names` of its parameters under `prefix`."""
        self._job, self._task, self._owner, self._prefix, self._names = job, task, owner, prefix, names
        self._name = scored_channel(job, task)
        self._folder = job.channels[self._name].folder if self._name else None
        self._is_given = False
        # Where its data was in training.
        self._folders: list[str] = []
        # Loader workers share it.
        self._was_read = RawValue("b")

    def arguments_for(
        self,
        arguments: Mapping[str, Any],
        paths: list[dict[str, Any]],
        with_path: Callable[[str, str, Path], Any],
    ) -> dict[str, Any]:
        """`arguments` are those that this job has set, and `paths` what the owner was given in training."""
        shipped = self._job.channels[MODEL_CHANNEL].folder / "code"
        paths = [
            it for it in paths if it["argument"] not in arguments and not (shipped / it["path"]).is_file()
        ]
        if paths:
            self._names = [*dict.fromkeys(it["argument"] for it in paths if it["argument"] == it["key"])]
            self._folders = [
                *dict.fromkeys(Path(it["path"]).parts[0] for it in paths if it["path"][0] not in "./")
            ]
        self._is_given = any(map(self._leads_there, [*arguments.values(), *(it["path"] for it in paths)]))
        if self._is_given or not self._folder:
            return {}
        named = [it for it in paths if self._task in re.split(r"[^a-z]", f"{it['key']} {it['path']}".lower())]
        chosen = paths if len({it["path"] for it in paths}) == 1 else named
        if len({it["path"] for it in chosen}) != 1 or not (target := self._target(chosen[0])):
            return {}
        changed = {it["argument"]: with_path(it["argument"], it["path"], target) for it in chosen}
        self._is_given = not any(it is ABSENT for it in changed.values())
        return changed if self._is_given else {}

    def _leads_there(self, value: Any) -> bool:
        if not (self._folder and isinstance(value, str | Path) and str(value)) or "\0" in str(value):
            return False
        return Path(os.path.realpath(self._job.source_dir / value)).is_relative_to(self._folder.resolve())

    def _target(self, path: Mapping[str, Any]) -> Path | None:
        """In the place of a file, the channel's file of that name, or its only one."""
        assert self._folder
        if not path["is_file"]:
            return self._folder
        files = list(files_under(self._folder).values())
        files = [it for it in files if it.name == Path(path["path"]).name] or files
        return files[0] if len(files) == 1 else None

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Code that was not given the channel may still find it, by its name or its variable."""
        if self._is_given or not self._folder:
            yield
            return
        write_watch.listeners.append(self._note)
        try:
            yield
        except Exception as error:
            if self._was_read.value or str(error).startswith(f"task={self._task} cannot tell"):
                raise
            raise JobError(
                f"{self._advice()} As it is, it fails with {type(error).__name__}: {error}"
            ) from error

    def _note(self, path: Path, use: write_watch.Use) -> None:
        if use == "read" and self._folder and path.is_relative_to(self._folder.resolve()):
            self._was_read.value = True

    def on_test_batch_start(self, *_: Any, **__: Any) -> None:
        if self._folder and not (self._is_given or self._was_read.value):
            raise JobError(self._advice())

    on_predict_batch_start: Any = on_test_batch_start

    def _advice(self) -> str:
        problem = (
            f"task={self._task} cannot tell where {self._owner.__name__} takes the channel '{self._name}'."
        )
        if not self._names and self._folders:
            return f"{problem} Name the channel {' or '.join(self._folders)}, and lay it out as in training."
        if not self._names:
            return f"{problem} Give it a parameter named {self._task}_dir, which receives that folder."
        keys = " or ".join(f"{self._prefix}.{it.replace('_', '-')}" for it in self._names)
        return (
            f"{problem} If it takes a path, set the hyperparameter {keys} to {self._name}, "
            f"or to {self._name}/FILE. Otherwise give it a parameter named {self._task}_dir."
        )
