"""Data hosts run no hooks. Once a hook has changed the dataset, a trainer must load its batches itself."""

from time import monotonic, thread_time

from lightning_byoc.data.indexed_loader import IndexedLoader
from lightning_byoc.runtime.user_state import UserState
from lightning_byoc.sagemaker.failure import JobError

# A look that is slower than this is not taken after every batch, but for only a share of the time.
_QUICK_SECONDS, _MOST_TIME_SHARE = 0.002, 0.02


class DatasetWatch:
    def __init__(self, loader: IndexedLoader) -> None:
        self._loader = loader
        self._change: str | None = None
        self.look()

    def look(self) -> None:
        # Time on a core, because a busy machine does not make the dataset any larger.
        began, original = thread_time(), self._loader.original
        self._state = UserState({"dataset": original.dataset, "collate_fn": original.collate_fn})
        seconds = thread_time() - began
        self._due_at = monotonic() + seconds / _MOST_TIME_SHARE if seconds > _QUICK_SECONDS else 0
        self._has_missed_batches = False

    def has_changed(self) -> bool:
        if not self._change:
            earlier = self._state
            self.look()
            if changes := self._state.changes_since(earlier):
                self._change = next(iter(changes))
                self._loader.ranks.print(
                    f"{self._change} has changed, which the data hosts cannot see. From now on, the training "
                    "hosts load their own batches."
                )
        return bool(self._change)

    def has_changed_in_epoch(self, is_last: bool) -> bool:
        # Loader workers would not see such a change either.
        if self._loader.original.num_workers or (monotonic() < self._due_at and not is_last):
            self._has_missed_batches = True
            return False
        is_late = self._has_missed_batches
        if self.has_changed() and is_late:
            raise JobError(
                f"{self._change} has changed within an epoch, and the data hosts have missed that."
            )
        return bool(self._change)
