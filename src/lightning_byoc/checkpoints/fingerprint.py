"""What must be the same for one job to continue from another's checkpoint."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from lightning_byoc.checkpoints.latest import LoadedCheckpoint
from lightning_byoc.sagemaker.archives import unless_deleted
from lightning_byoc.sagemaker.changes import is_learning_rate, never_matters, sets_step_size
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.input_digests import Digests
from lightning_byoc.sagemaker.known_secrets import without_secrets
from lightning_byoc.sagemaker.secret_values import masked


class Fingerprint:
    def __init__(
        self, given: Mapping[str, Any] = {}, defaults: Mapping[str, Any] = {}, code: Mapping[str, Path] = {}
    ) -> None:
        """`given` and `defaults` hold hyperparameters by name, and `code` holds the user's source files."""
        self._defaults = _comparable(defaults)
        self.values = _comparable({**defaults, **given})
        self.inputs: Digests = {}
        self.code: dict[str, int] = {}
        for name, file in code.items():
            with unless_deleted(file):
                # Line endings are left out, because a checkout on Windows changes them.
                self.code[name] = zlib.crc32(b"\n".join(file.read_bytes().splitlines()))

    def edited_code(self, checkpoint: LoadedCheckpoint) -> list[str]:
        earlier = checkpoint.state["code"]
        return [name for name, crc in self.code.items() if earlier.get(name, crc) != crc]

    def check_resume_compatible(self, checkpoint: LoadedCheckpoint, say: Callable[[str], None]) -> list[str]:
        """Raise JobError for another run's checkpoint. Return the learning rates that this job changes."""
        now = self.values
        saved = _comparable(checkpoint.state["fingerprint"])
        # A parameter that the recipe has gained since then counts as having had its default.
        then = self._defaults | saved
        keys = ["recipe"] if now.get("recipe") != then.get("recipe") else now | saved
        changed = [key for key in keys if then.get(key) != now.get(key)]
        # Where one of the two jobs left the mode open, what counts is the mode that it took.
        if "monitor-mode" in changed and now.get("monitor-mode") in (None, checkpoint.state["best"]["mode"]):
            changed.remove("monitor-mode")
        changes = {key: f"{key} was {then.get(key)!r} and is now {now.get(key)!r}" for key in changed}
        rates = [*filter(is_learning_rate, changes)]
        allowed = [*filter(sets_step_size, changes)]
        if changes and (checkpoint.is_own or len(allowed) < len(changes)):
            advice = " To go on with this change, use resume-from." if len(allowed) == len(changes) else ""
            raise JobError(
                f"{checkpoint.name} belongs to another training run: {'; '.join(changes.values())}. "
                f"Give each job a checkpoint folder of its own.{advice}"
            )
        if changes:
            say(f"Going on from {checkpoint.name} with a change: {'; '.join(changes.values())}.")
        if edited := self.edited_code(checkpoint):
            say(
                f"Warning: the code has changed since {checkpoint.name} was written ({', '.join(edited)}). "
                "Its weights and its best score come from the old code. To start over, use an empty "
                "checkpoint folder."
            )
        return rates


def _comparable(values: Mapping[str, Any]) -> dict[str, Any]:
    """Free of memory addresses and of a set's order, which change from run to run."""
    return {
        key: without_secrets(value)
        if key.startswith("argument.")
        else masked(
            to_jsonable_python(
                sorted(value, key=repr) if isinstance(value, set | frozenset) else value,
                fallback=lambda it: getattr(it, "__name__", type(it).__name__),
            )
        )
        for key, value in values.items()
        if not never_matters(key, value or "")
    }
