"""State that a restart cannot bring back is named when it is first saved, and fails the restart."""

from collections.abc import Mapping

from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.failure import JobError

_NAMED = 5
_ADVICE = (
    "Keep that state in something that can be pickled, such as a counter. To go on without it, set the "
    "hyperparameter allow-lost-state=true."
)


class LostState:
    """Every rank must call each method."""

    def __init__(self, ranks: DistContext, is_allowed: bool) -> None:
        self._ranks, self._is_allowed = ranks, is_allowed
        self._named: set[str] = set()

    def after_saving(self, objects: StateDict) -> None:
        everyones = self._ranks.gather((objects["lost"], objects["caches"]))
        lost = {name: why for each, _ in everyones for name, why in each.items() if name not in self._named}
        caches = sorted({name for _, each in everyones for name in each} - self._named)
        self._named.update(lost, caches)
        if caches:
            self._ranks.print(
                f"Loading the data fills {', '.join(caches[:_NAMED])}. Checkpoints leave that out as a cache."
            )
        if not lost:
            return
        problem = f"training changes {_listed(lost)}, and a restart could not bring that back."
        if self._is_allowed:
            self._ranks.print(f"Warning: {problem}")
        elif self._ranks.cluster.rehearsal:
            raise JobError(f"{problem} {_ADVICE}")
        else:
            self._ranks.print(f"Warning: {problem} This job goes on, but a restart will fail. {_ADVICE}")

    def after_restoring(self, lost: Mapping[str, str], checkpoint: str) -> None:
        lost = {name: why for each in self._ranks.gather(dict(lost)) for name, why in each.items()}
        problem = f"training had changed {_listed(lost)}, and {checkpoint} cannot bring that back."
        if lost and not self._is_allowed:
            raise JobError(f"{problem} {_ADVICE}")
        if lost:
            self._ranks.print(f"Warning: {problem} The job goes on without it.")


def each_ranks_own(ranks: list[StateDict]) -> dict[str, str]:
    """Arrays that each rank has filled with values of its own cannot be dealt out to other ranks."""
    arrays = [it["objects"]["arrays"] for it in ranks]
    names = {name for each in arrays for name in each if any(it.get(name) != each[name] for it in arrays)}
    return dict.fromkeys(sorted(names), f"each of the {len(ranks)} earlier ranks had its own values")


def _listed(lost: Mapping[str, str]) -> str:
    named = [f"{name} ({why.rstrip('.')})" for name, why in list(lost.items())[:_NAMED]]
    return ", ".join(named) + (f" and {len(lost) - _NAMED} more" if len(lost) > _NAMED else "")
