"""A step that only appends its loss to a list, or adds it to a total, can still be shared.

Each rank has recorded the loss of its own samples, and the mean over all ranks' then takes its place.
"""

import math
from typing import Any

from torch import Tensor

from lightning_byoc.data.job_loaders import JobLoaders
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.user_state import UserState


class LossRecords:
    """Every rank must create this, and call each method."""

    def __init__(self, before: UserState, now: UserState, loss: Any, ranks: DistContext) -> None:
        """One step, with this loss, lies between the two states."""
        self._ranks = ranks
        changed = now.changes_since(before)
        lists = {path: it for path, it in now.lists.items() if path in changed and _equals(it[-1], loss)}
        totals = {
            path: (now.owners[owner], name)
            for path in changed
            for owner, _, name in [path.rpartition(".")]
            if owner in now.owners and _has_added(before.values.get(path), changed[path], loss)
        }
        everywhere = set.intersection(*ranks.gather({*lists, *totals}))
        self._lists = [(lists[path], before.values.get(path, 0)) for path in everywhere & lists.keys()]
        self._totals = [(totals[path], before.values[path]) for path in everywhere & totals.keys()]

    def before_step(self) -> None:
        self._lists = [(records, len(records)) for records, _ in self._lists]
        self._totals = [(place, _number(getattr(*place, None))) for place, _ in self._totals]

    def after_step(self, loss: Any, loaders: JobLoaders) -> None:
        """What does not record the loss this time is left alone, for the ranks to compare."""
        if not (self._lists or self._totals):
            return
        share = loaders.weight.share
        (mean,) = self._ranks.all_reduce_sum(_number(loss) * share if share else 0)
        for records, length in self._lists:
            if len(records) == length + 1 and _equals(records[-1], loss):
                records[-1] = _like(records[-1], mean)
        for (owner, name), earlier in self._totals:
            if _has_added(earlier, total := getattr(owner, name, None), loss):
                setattr(owner, name, _like(total, earlier + mean))


def _number(value: Any) -> float:
    is_scalar = isinstance(value, Tensor) and value.numel() == 1
    return float(value.item() if is_scalar else value if type(value) in (int, float) else math.nan)


def _equals(value: Any, loss: Any) -> bool:
    return _number(value) == _number(loss)


def _has_added(earlier: Any, total: Any, loss: Any) -> bool:
    """Up to the rounding of a total in single precision."""
    return math.isclose(_number(earlier) + _number(loss), _number(total), rel_tol=2e-7) and total != earlier


def _like(value: Any, number: float) -> Any:
    return value.detach().new_full(value.shape, number) if isinstance(value, Tensor) else number
