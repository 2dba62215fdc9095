"""Tell a cache from state: it is large, and loading the data is what fills it."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from lightning_byoc.snapshot.arrays import mapped_ranges
from lightning_byoc.snapshot.baseline import Baseline, Node, differing
from lightning_byoc.snapshot.inner_state import is_generator
from lightning_byoc.snapshot.kinds import CONTAINERS
from lightning_byoc.snapshot.parts import CONTENT, content_of
from lightning_byoc.snapshot.save import LEFT_OUT, Edits, fits_in, name_of

_ARRAYS = (Tensor, np.ndarray)
# An object, and one of its attributes or else CONTENT.
Place = tuple[Node, Any]


class Caches:
    """What loading changes in one object belongs together, as a flag does with what it says is loaded."""

    def __init__(self, baseline: Baseline) -> None:
        self._baseline = baseline
        self._groups: dict[Node, set[Place]] = defaultdict(set)
        # By how much each number has grown in each load that was watched.
        self._growth: dict[Place, list[float]] = defaultdict(list)
        self._left_out: set[Node] = set()
        self._has_read_arrays: set[Node] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Surrounds a load. A large array is read only once something beside it has been seen to fill."""
        filling = {owner for owner, group in self._groups.items() if any(it[1] == CONTENT for it in group)}
        suspects, self._has_read_arrays = filling - self._has_read_arrays, filling

        def look(node: Node) -> Any:
            is_suspect = bool(suspects) and isinstance(node.value, _ARRAYS) and _owner(node) in suspects
            return self._baseline.look(node, reads=is_suspect)

        before = {node: look(node) for node in self._baseline.nodes.values()}
        yield
        mapped_ranges.cache_clear()
        for node, then in before.items():
            for key in differing(then, now := look(node)) if not is_generator(node.value) else ():
                is_attribute = type(key) is str and key[0] != "<"
                if not is_generator(now.get(key)):
                    self._groups[_owner(node)].add((node, key if is_attribute else CONTENT))
                if is_attribute and {type(then.get(key)), type(now.get(key))} <= {int, float}:
                    self._growth[node, key].append(now[key] - then[key])

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    def leave_out(
        self, edits: Edits, among: Callable[[Node], bool], size: int, allows_handles: bool = False
    ) -> list[Place]:
        """Mark each group that takes more than `size` bytes or holds a handle, and return their places."""
        places = []
        for owner in [it for it in self._groups if self._baseline.nodes.get(id(it.value)) is not it]:
            del self._groups[owner]  # its loader has been replaced
        for owner, group in ((it, group) for it, group in self._groups.items() if among(it)):
            own: Edits = defaultdict(dict)
            for node, key in group:
                own[node] |= {name: it for name, it in edits.get(node, {}).items() if _is_in(name, key)}
                # A quick look has not read it, and must not take a flag without what that stands for.
                own[node] |= (
                    {CONTENT: content_of(node.value)}
                    if key == CONTENT and node.is_large and isinstance(node.value, _ARRAYS)
                    else {}
                )
            if owner not in self._left_out and fits_in(self._baseline, own, size, allows_handles):
                continue
            self._left_out.add(owner)
            # Beside an array or a list, a count may say how full that is.
            counts = not any(isinstance(it.value, (list, *_ARRAYS)) for it, _ in group)
            for node, key in (it for it in group if not (counts and self._is_counter(it))):
                rest = {name: it for name, it in edits.get(node, {}).items() if not _is_in(name, key)}
                edits[node] = rest | {key: LEFT_OUT}
                places.append((node, key))
        return places

    def _is_counter(self, place: Place) -> bool:
        growth = self._growth.get(place, [])
        return len(growth) > 1 and min(growth) > 0 and growth[0] == growth[1]


def names_of(places: list[Place]) -> list[str]:
    return sorted({name_of(*place) for place in places})


def _is_in(name: Any, key: Any) -> bool:
    return bool(name == key or (key == CONTENT and (type(name) is tuple or name[0] == "<")))


def _owner(node: Node) -> Node:
    while isinstance(node.value, (*CONTAINERS, *_ARRAYS, tuple)) and node.holders:
        holder = node.holders[0][0]
        if len(holder.address) >= len(node.address):
            break
        node = holder
    return node
