"""What the packages of the core ask of each other, so that imports and calls both point one way."""

from contextlib import AbstractContextManager
from typing import Any, Protocol

StateDict = dict[str, Any]


class JobStrategy(Protocol):
    """What the core needs from a strategy beyond Lightning's own interface."""

    # Whether each rank holds only a part of the weights and of the optimizer's state.
    splits_model: bool

    @property
    def has_replicas(self) -> bool:
        """Whether there are several ranks that must all hold the same weights."""

    # Every rank must call each of the following methods.

    def copy_weights(self) -> StateDict | None:
        """A copy in main memory: each rank's own part of a split model, or else all of it on rank 0."""

    def own_part(self, weights: StateDict) -> StateDict:
        """A checkpoint's weights in the form that `copy_weights` gives."""

    def load_weights(self, weights: StateDict | None) -> None:
        """Load what `copy_weights` gave."""

    def full_tensor(self, part: Any) -> Any:
        """On rank 0, the complete value of one entry of `copy_weights`."""

    def full_model(self, weights: StateDict) -> AbstractContextManager[None]:
        """Within this, rank 0 can use the complete model alone, with the weights that it has loaded."""

    def before_validation_steps(self) -> None:
        """Share the buffers that a validation scores. Its start hooks have run."""

    def any_in_step(self, flag: bool) -> bool:
        """Whether the flag is set on any rank that must run this evaluation step with this one."""


class JobLoader:
    """What the Trainer iterates over in place of a user's loader. data/ has the kinds."""

    original: Any
    ranks: Any
    # Whether the user's loader has a state of its own, from which it resumes.
    restores_itself = False


class LoadingWatcher(Protocol):
    """It sees what loading does to the user's objects."""

    def before_workers(self, loader: JobLoader) -> None:
        """Persistent workers are about to start, and will keep what they see now."""

    def watching_load(self, number: int) -> AbstractContextManager[None] | None: ...


class TrainingData(Protocol):
    """All the loaders of one Trainer, and their place in the epoch."""

    seed: int
    follows_ddp: bool

    @property
    def drawing_rank(self) -> int: ...

    def state_dict(self) -> StateDict: ...

    def bookmarks(self) -> list[Any]: ...

    def seek(self, saved: StateDict, bookmarks: list[Any]) -> bool: ...


class Stateful(Protocol):
    """A part of the job whose state is the same on every rank."""

    def state_dict(self) -> StateDict: ...

    def load_state_dict(self, state: StateDict) -> None: ...


class SharedSteps(Stateful, Protocol):
    def check(self) -> None:
        """Return only if the steps so far have kept the rule for the user's code."""


class RankStateful(Protocol):
    """A part of the job whose state differs by rank. It loads from the states of all the saved ranks."""

    def state_dict(self) -> StateDict: ...

    def load_state_dicts(self, states: list[StateDict]) -> None: ...
