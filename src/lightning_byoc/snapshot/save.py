"""Turn what has changed since a baseline into a snapshot, which holds only tensors, numbers and text."""

from collections.abc import Collection
from typing import Any

import numpy as np
from torch import Tensor

from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.snapshot.baseline import IDENTITY, OUTLINE, Baseline, Node, readable
from lightning_byoc.snapshot.digests import TooLarge
from lightning_byoc.snapshot.handles import reopening
from lightning_byoc.snapshot.kinds import Kind
from lightning_byoc.snapshot.parts import ABSENT, CONTENT, MEMORY, ORDER, Items, Parts, content_of
from lightning_byoc.snapshot.writer import Raw, Writer, is_handle

# For each object, the parts that it is to get.
Edits = dict[Node, Parts]
# In place of where a value starts in the pickle: the part is gone, or it stays as the new process has it.
REMOVED, LEFT = -1, -2
LEFT_OUT: Any = object()


def edits_for(baseline: Baseline, changes: dict[Node, Parts]) -> Edits:
    """An object that cannot be set in place gets the part IDENTITY, and its holders get a new one."""
    edits = {node: _values(node, parts) for node, parts in changes.items()}
    pending = [node for node, parts in edits.items() if IDENTITY in parts]
    while pending:
        for holder, key in pending.pop().holders:
            if holder.kind is not Kind.FROZEN:
                _add_link(baseline, edits, holder, key)
            elif IDENTITY not in edits.get(holder, {}):
                edits[holder] = {IDENTITY: LEFT_OUT}
                pending.append(holder)
    # The user's own loading may put a copy in the place of an object that others still hold.
    for node in [it for it in edits if not isinstance(it.value, Tensor)]:
        for holder, key in node.holders:
            if holder.kind is Kind.OPEN and key not in (CONTENT, "__class__", "__bases__", "callbacks"):
                _add_link(baseline, edits, holder, key)
    return edits


def _add_link(baseline: Baseline, edits: Edits, holder: Node, key: Any) -> None:
    parts = edits.setdefault(holder, {})
    if key not in parts and not (type(key) is tuple and CONTENT in parts):
        parts |= _values(holder, {key: baseline.look(holder, reads=False).get(key, ABSENT)})


def _values(node: Node, changed: Parts) -> Parts:
    if IDENTITY in changed or node.kind is Kind.FROZEN:
        return {IDENTITY: LEFT_OUT}
    if not changed.keys() & {CONTENT, OUTLINE, MEMORY}:
        return dict(changed)
    attributes = {key: it for key, it in changed.items() if type(key) is str and key[0] != "<"}
    return attributes | {MEMORY if MEMORY in changed else CONTENT: content_of(node.value)}


def save(baseline: Baseline, edits: Edits) -> tuple[StateDict, dict[tuple[Node, Any], str]]:
    """The snapshot, and why each part that it could not take is lost."""
    lost: dict[tuple[Node, Any], str] = {}
    known = _still_known(baseline, edits)
    while True:
        writer, entries, entry = Writer(known), [], None
        try:
            for node, parts in edits.items():
                for key, value in parts.items():
                    entry, handles = (node, key), writer.handles
                    start = LEFT if entry in lost else _add(writer, known, node, key, value)
                    entries.append((node.address, key, start, writer.handles > handles))
            (index := Writer(known)).add(entries)
            return {"tensors": [*index.finish(), *writer.finish()]}, lost
        except Exception as error:
            if entry is None or entry in lost:
                raise
            # The pickler may be midway through an object that a later value shares, so it starts again.
            lost[entry] = str(error) or type(error).__name__


def fits_in(baseline: Baseline, edits: Edits, size: int, allows_handles: bool = False) -> bool:
    """Whether it takes at most so many bytes, and has no handle that would be left out."""
    known = _still_known(baseline, edits)
    writer = Writer(known, size)
    try:
        for node, parts in edits.items():
            for key, value in parts.items():
                if (
                    _add(writer, known, node, key, value) == LEFT
                    and value is not LEFT_OUT
                    and not allows_handles
                ):
                    return False
    except TooLarge:
        return False
    except Exception:
        return True  # `save` will name it
    return allows_handles or not writer.handles


def name_of(node: Node, key: Any) -> str:
    return readable(node.address, key)


def _still_known(baseline: Baseline, edits: Edits) -> dict[int, Node]:
    replaced = {id(node.value) for node, parts in edits.items() if IDENTITY in parts}
    return (
        {key: it for key, it in baseline.nodes.items() if key not in replaced} if replaced else baseline.nodes
    )


def _add(writer: Writer, known: Collection[int], node: Node, key: Any, value: Any) -> int:
    if value is ABSENT:
        return REMOVED
    if value is LEFT_OUT or (id(value) not in known and is_handle(value) and not reopening(value)):
        return LEFT
    if key == CONTENT and isinstance(node.value, Tensor):
        value = Raw(value)
    elif key == CONTENT and isinstance(node.value, np.ndarray):
        value = np.array(value)
    elif type(value) is Items or key == ORDER:
        value = tuple(value)
    return writer.add(value)
