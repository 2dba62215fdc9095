"""Every object that can be reached from some roots, with an address and the parts that it had at first."""

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, repeat
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from lightning_byoc.compat.attributes import edit_count
from lightning_byoc.snapshot.arrays import array_checksum, is_mapped, mapped_ranges, place_of, size_of
from lightning_byoc.snapshot.digests import TooLarge, digest
from lightning_byoc.snapshot.inner_state import split_state
from lightning_byoc.snapshot.kinds import CONTAINERS, Kind, kind_of
from lightning_byoc.snapshot.parts import (
    ABSENT,
    CONTENT,
    MEMORY,
    Items,
    Parts,
    attributes_of,
    elements_of,
    is_same,
    items_of,
)

# A longer container gets one checksum, and so does every container once so many objects have been found in
# them. The memory that watching takes therefore does not grow with the data.
_ELEMENTS, _OBJECTS_IN_CONTAINERS = 256, 3000
# A quick look reads content up to these sizes, each and in all.
_QUICK_BYTES, _ALL_QUICK_BYTES = 2**18, 2**22
_SAMPLED = 64
# Two more keys: a sign of large content that costs nothing to read, and what cannot be set in place.
OUTLINE, IDENTITY = "<outline>", "<identity>"
# The round in which an object was first seen, the name of its root, and the keys that lead on to it.
Address = tuple[Any, ...]


@dataclass(slots=True, eq=False)
class Node:
    value: Any
    address: Address
    kind: Kind
    parts: Parts = field(default_factory=dict)
    # Each node that holds this one, with the key under which it does.
    holders: list[tuple["Node", Any]] = field(default_factory=list)
    # Whether its content stands as a checksum, and whether only a full look computes that.
    is_summed: bool = False
    is_large: bool = False
    # What is saved even if it is as it was at first.
    pinned: frozenset[Any] = frozenset()


class Baseline:
    def __init__(self, hidden: Callable[[Any], Collection[Any] | None] = lambda _: ()) -> None:
        """`hidden` gives the keys of an object that are not watched, or None for all of them."""
        self.nodes: dict[int, Node] = {}
        self.roots: dict[str, Node] = {}
        # By id, the model's weights, which a checkpoint holds anyway. They are not read.
        self.weights: set[int] = set()
        self._hidden = hidden
        self._by_address: dict[Address, Node] = {}
        self._room, self._quick_room = _OBJECTS_IN_CONTAINERS, _ALL_QUICK_BYTES

    def add(self, roots: Mapping[str, Any], stage: Any, reads: bool = True) -> list[Node]:
        """Watch what is not watched yet, and return that. Without `reads`, large content is left unread."""
        found: deque[Node] = deque()
        for name, value in roots.items():
            if node := self._node_for(value, (stage, name), found, is_root=True):
                self.roots[name] = node
        return self._explore(found, stage, reads)

    def start_again(self, roots: Mapping[str, Any], stage: Any, reads: bool) -> None:
        """Every object counts as unchanged now. Those that were known keep their addresses."""
        found = deque(self.nodes.values())
        self._room, self._quick_room = _OBJECTS_IN_CONTAINERS, _ALL_QUICK_BYTES
        for node in found:
            node.holders, node.pinned = [], frozenset()
        for name, value in roots.items():
            if root := self._node_for(value, (stage, name), found, is_root=True):
                self.roots[name] = root
        self._explore(found, stage, reads)

    def remove(self, stage: Any) -> None:
        self._room = _OBJECTS_IN_CONTAINERS
        for node in [it for it in self.nodes.values() if it.address[0] == stage]:
            del self.nodes[id(node.value)]
            self._by_address.pop(node.address, None)
        self.roots = {name: it for name, it in self.roots.items() if it.address[0] != stage}
        for node in self.nodes.values():
            node.holders = [it for it in node.holders if it[0].address[0] != stage]

    def find(self, address: Address) -> Node | None:
        if node := self._by_address.get(address):
            return node
        # This process may have come across it in another round, or by another way.
        node = self.roots.get(address[1])
        for step in address[2:]:
            held = (it for _, key, it in _members(node.parts) if key == step) if node else ()
            node = self.nodes.get(id(next(iter(held), None)))
        return node

    def name_of(self, value: Any) -> int | None:
        return id(value) if id(value) in self.nodes else None

    def reachable(self, values: Iterable[Any], beyond: Callable[[Any], bool]) -> set[Node]:
        """The nodes that these lead to now, through objects for which `beyond` holds."""
        pending, seen = list(values), {}
        while pending:
            if id(value := pending.pop()) not in seen and kind_of(value) is not Kind.PLAIN and beyond(value):
                seen[id(value)] = value
                node = self.nodes.get(id(value)) or self._blank(value, ())
                pending += [it for _, _, it in _members(self._open_parts(node))]
        return {self.nodes[key] for key in seen if key in self.nodes}

    def look(self, node: Node, reads: bool) -> Parts:
        """Its parts now. Without `reads`, large content is taken to be what it was."""
        parts = self._open_parts(node)
        if node.is_summed:
            if node.is_large and not reads:
                parts |= {key: node.parts[key] for key in (CONTENT, IDENTITY) if key in node.parts}
            else:
                parts |= self._sums(node)
        return parts

    def changes(self, reads: Callable[[Node], bool]) -> dict[Node, Parts]:
        """The parts that differ from what they were at first, as they are now."""
        mapped_ranges.cache_clear()
        found = {}
        for node in self.nodes.values():
            now = self.look(node, node.is_large and reads(node))
            if keys := [*differing(node.parts, now), *node.pinned]:
                found[node] = {key: now.get(key, ABSENT) for key in keys}
        return found

    def _explore(self, pending: deque[Node], stage: Any, reads: bool) -> list[Node]:
        mapped_ranges.cache_clear()
        explored = []
        while pending:
            explored.append(node := pending.popleft())
            if isinstance(node.value, (*CONTAINERS, tuple, frozenset)):
                self._decide_on_container(node)
            node.parts = self._open_parts(node)
            for key, step, value in _members(node.parts):
                if member := self._node_for(value, (stage, *node.address[1:], step), pending):
                    member.holders.append((node, key))
        # Only now, because a checksum takes an object that is watched by itself for its name.
        for node in (it for it in explored if it.is_summed):
            try:
                node.parts |= self._sums(node, limit=min(_QUICK_BYTES, self._quick_room))
                node.is_large = False
            except TooLarge:
                node.is_large = True
                node.parts |= self._sums(node) if reads else {}
        return explored

    def _node_for(
        self, value: Any, address: Address, found: deque[Node], is_root: bool = False
    ) -> Node | None:
        if (node := self.nodes.get(id(value))) is None:
            if kind_of(value) is Kind.PLAIN and not (is_root and isinstance(value, ModuleType)):
                return None
            node = self.nodes[id(value)] = self._by_address[address] = self._blank(value, address)
            found.append(node)
        return node

    def _blank(self, value: Any, address: Address) -> Node:
        kind = Kind.HANDLE if self._hidden(value) is None else kind_of(value)
        is_long = isinstance(value, (*CONTAINERS, tuple, frozenset)) and len(value) > _ELEMENTS
        is_summed = kind is Kind.CLOSED or is_long or isinstance(value, Tensor | np.ndarray)
        return Node(value, address, kind, is_summed=is_summed and kind is not Kind.HANDLE)

    def _decide_on_container(self, node: Node) -> None:
        # A network's layers and hooks are never data, however many there are.
        is_layers = any(isinstance(it.value, nn.Module) and str(key)[0] == "_" for it, key in node.holders)
        if node.kind is Kind.HANDLE or is_layers:
            node.is_summed = False
        elif len(node.value) > _ELEMENTS:
            node.is_summed = True
        else:
            count = sum(kind_of(it) is not Kind.PLAIN for it in elements_of(node.value))
            node.is_summed = count > self._room
            self._room -= 0 if node.is_summed else count

    def _open_parts(self, node: Node) -> Parts:
        value = node.value
        if node.kind is Kind.HANDLE or node.kind is Kind.CLOSED:
            return {}
        parts = attributes_of(value)
        if isinstance(value, Tensor):
            parts[MEMORY] = place_of(value)
        elif isinstance(value, (*CONTAINERS, tuple, frozenset)):
            if node.is_summed or len(value) > max(_ELEMENTS, len(node.parts)) * 16:
                parts[OUTLINE] = _outline(value)
            else:
                parts |= items_of(value)
        for key in self._hidden(value) or ():
            parts.pop(key, None)
        return parts

    def _sums(self, node: Node, limit: float = float("inf")) -> Parts:
        value = node.value
        if isinstance(value, Tensor) or (isinstance(value, np.ndarray) and not value.dtype.hasobject):
            if id(value) in self.weights:
                return {CONTENT: edit_count(value)}
            size = 0 if is_mapped(value) else size_of(value)
            sums = {CONTENT: array_checksum(value)} if size <= limit else {}
        elif node.kind is Kind.CLOSED:
            halves: Any = (), ()
            with suppress(Exception):
                halves = [[it] for it in split_state(value)]
            # An iterator that cannot be pickled, such as a generator, is looked into to see if it moves.
            inside = halves[0] or [value] * issubclass(type(value), Iterator)
            looked_into = digest(inside, lambda it: None if it is value else self.name_of(it), limit)
            state = digest(halves[1], self.name_of, limit)
            sums, size = {IDENTITY: looked_into.crc, CONTENT: state.crc}, looked_into.size + state.size
        else:
            crc, size = digest(elements_of(value), self.name_of, limit)
            sums = {IDENTITY if node.kind is Kind.FROZEN else CONTENT: crc}
        if size > limit:
            raise TooLarge
        self._quick_room -= size if limit < float("inf") else 0
        return sums


def differing(then: Parts, now: Parts) -> list[Any]:
    if len(then) == len(now) and all(map(is_, then.values(), now.values())) and then.keys() == now.keys():
        return []
    return [key for key in then | now if not is_same(then.get(key, ABSENT), now.get(key, ABSENT))]


def _members(parts: Parts) -> Iterator[tuple[Any, Any, Any]]:
    """The key of each part that may be an object, the step to it in an address, and the object."""
    for key, value in parts.items():
        if type(value) is Items:
            yield from ((key, place, it) for place, it in enumerate(value))
        elif key not in (CONTENT, MEMORY, OUTLINE, IDENTITY):
            yield key, key, value


def _outline(container: Any) -> tuple[int, int]:
    """A cache grows, or has gaps that it fills."""
    values = container.values() if isinstance(container, dict) else container
    has_gaps = any(
        it is None for it in islice(reversed(values) if hasattr(values, "__reversed__") else (), _SAMPLED)
    )
    return len(container), sum(map(is_, values, repeat(None))) if has_gaps else 0


def readable(address: Address, key: Any = None) -> str:
    text = str(address[1])
    for step in (*address[2:], key):
        if type(step) is tuple or type(step) is int:
            text += f"[{step[0] if type(step) is tuple else step!r}]"
        elif step and not step.startswith("<"):
            text += f".{step}"
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text).removeprefix("__main__.")
