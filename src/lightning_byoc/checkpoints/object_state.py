"""One rank's snapshots of the user's objects: now, and at the earlier moments that a restart repeats."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
from lightning import Trainer
from torch import Tensor

from lightning_byoc.checkpoints.kept_files import KeptFiles
from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.checkpoints.watched_objects import WatchedObjects
from lightning_byoc.compat.attributes import next_hook_id
from lightning_byoc.compat.loop_state import last_validation_reload, reloads_loaders
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.snapshot.arrays import array_checksum, is_dense, size_of
from lightning_byoc.snapshot.baseline import IDENTITY, Node
from lightning_byoc.snapshot.caches import Caches, names_of
from lightning_byoc.snapshot.inner_state import is_generator
from lightning_byoc.snapshot.kinds import Kind, kind_of
from lightning_byoc.snapshot.parts import ABSENT, CONTENT, Items, Parts
from lightning_byoc.snapshot.save import LEFT_OUT, Edits, edits_for, fits_in, name_of, save

# What loading has changed is a cache from these sizes on. A stream then has to read its earlier epochs again.
_CACHE_BYTES, _STREAM_CACHE_BYTES = 2**20, 2**24
# The most that is kept of one value from the start hooks, and from before a loader was made.
_START_BYTES, _EARLIER_BYTES = 2**26, 2**24
# The batches of each loader whose loading is watched. A sanity check may have cached the first two.
_WATCHED_LOADS = (0, 3, 4)


class ObjectState:
    """Create this before Lightning loads a checkpoint. None of its methods waits for another rank."""

    def __init__(self, trainer: Trainer, ranks: DistContext, files: KeptFiles, splits_model: bool) -> None:
        self._trainer, self._ranks, self._files, self._splits_model = trainer, ranks, files, splits_model
        self.watched = WatchedObjects(trainer, splits_model)
        self.baseline = self.watched.baseline
        self._caches = Caches(self.baseline)
        # The snapshots from the start hooks and from the start of this epoch.
        self.start: StateDict = {}
        self.epoch: StateDict | None = None
        # For each hook that has made loaders, the epoch in which it did and the snapshot from just before.
        self.made: dict[str, StateDict] = {}
        # For each loader with persistent workers, the snapshot from when they were started.
        self.workers: dict[str, StateDict] = {}
        # Otherwise the baseline would hold on to the weights from before they were split.
        if not splits_model:
            self.watched.begin_round("set up")

    def before_start_hooks(self) -> None:
        self.watched.begin_round("built")
        self.first_weights = weights_sample(self._trainer) if not self._splits_model else 0

    def save_start(self) -> None:
        """The start hooks run again after a restart, and mostly make the same things."""
        edits = self._without_weights(self.baseline.changes(lambda _: False))
        weights = sum(map(size_of, self._trainer.lightning_module.parameters()))
        too_large = self._leave_out_larger(edits, min(_START_BYTES, _CACHE_BYTES + 2 * weights))
        self.start = self._save(edits, copies=True)[0] | {
            "too_large": too_large,
            "weights": self.first_weights,
        }

    def after_start_hooks(self) -> None:
        self.watched.begin_round("started", reads=True)
        for name in filter(self.watched.loaders, ("train_dataloader", "val_dataloader")):
            self.made[name] = {"epoch": None, "before": None}
            self.watched.add_loaders(name, is_reloaded=False)

    @contextmanager
    def making_loaders(self, name: str) -> Iterator[None]:
        """Surrounds a later call of `train_dataloader` or `val_dataloader`."""
        self.forget_loaders(name)
        edits = self._without_weights(self.baseline.changes(lambda _: False))
        self._leave_out_caches(edits)
        self._leave_out_larger(edits, _EARLIER_BYTES)
        made = {"epoch": self._trainer.current_epoch, "before": self._save(edits, copies=True)[0]}
        yield
        self.watched.add_loaders(name, is_reloaded=bool(reloads_loaders(self._trainer)))
        self.made[name] = made

    def forget_loaders(self, name: str) -> None:
        self.baseline.remove(name)
        self.made.pop(name, None)
        self.workers = {path: it for path, it in self.workers.items() if not path.startswith(name)}

    def begin_epoch(self) -> None:
        """The epoch's length and order, its streams and its workers all start from what is there now."""
        loaders = self.watched.loaders("train_dataloader").values()
        self.epoch = self._moment(reads=any(it.reads_early for it in loaders))

    def before_workers(self, loader: Any) -> None:
        for path in (path for path, it in self.watched.loaders().items() if it is loader):
            self.workers.setdefault(path, self._moment(reads=True))

    def watching_load(self, number: int) -> AbstractContextManager[None] | None:
        """Surrounds the loading of a loader's batch. None if no later one is watched."""
        if number > max(_WATCHED_LOADS):
            return None
        return self._caches.watching() if number in _WATCHED_LOADS else nullcontext()

    def state_dict(self, checkpoint: StateDict, mid_epoch: bool) -> StateDict:
        """`checkpoint` is Lightning's part, whose weights need no second copy."""
        self.watched.add_late_modules()
        changes = self.baseline.changes(lambda _: True)
        sections = [checkpoint.get(it, {}) for it in ("state_dict", "current_model_state")]
        kept = {
            it.data_ptr()
            for each in sections
            for it in each.values()
            if isinstance(it, Tensor) and is_dense(it)
        }
        edits = self._without_weights(changes, kept)
        caches = self._leave_out_caches(edits)
        latest, lost = self._save(edits, copies=False)
        replayed, lost = self._split_lost(lost, caches)
        # A stream in mid-epoch is read again from the epoch's start, where less may have been lost.
        replayed = {it for it in replayed if not (mid_epoch and it.startswith("train"))}
        return {
            "latest": latest,
            "start": self.start,
            "epoch": self.epoch if mid_epoch else None,
            "made": self.made,
            "workers": self.workers,
            "lost": {name_of(*place): why for place, why in lost.items()},
            "caches": names_of(caches),
            "replayed": sorted(replayed.union(self.epoch["replayed"] if self.epoch and mid_epoch else ())),
            "arrays": self._edited_arrays(changes, edits),
            "modules": self.watched.late_modules(),
            "passes": {path: it.passes() for path, it in self.watched.loaders().items()},
            "last_validation_reload": last_validation_reload(self._trainer),
            "next_hook_id": next_hook_id(),
        }

    def changed_values(self) -> Edits:
        """What a restart promises to bring back, other than the weights."""
        edits = self._without_weights(self.baseline.changes(lambda _: True))
        self._leave_out_caches(edits)
        return edits

    def data(self) -> set[Node]:
        return self.watched.data_of(it.given for it in self.watched.loaders().values())

    def _moment(self, reads: bool) -> StateDict:
        """The data, and the plain values and generators elsewhere, which the data may read."""
        data = self.data()
        changes = self.baseline.changes(lambda it: reads and it in data)
        # One that nobody has seeded starts elsewhere in each process.
        changes |= {it: {CONTENT: None} for it in data if is_generator(it.value) and it.kind is Kind.CLOSED}
        covered = {
            node: {key: it for key, it in parts.items() if is_in_moment(node, key, it, data)}
            for node, parts in changes.items()
        }
        edits = self._without_weights({node: parts for node, parts in covered.items() if parts})
        caches = self._leave_out_caches(edits)
        snapshot, lost = self._save(edits, copies=True)
        return snapshot | {"replayed": sorted(self._split_lost(lost, caches)[0])}

    def _without_weights(self, changes: dict[Node, Parts], kept: set[int] | None = None) -> Edits:
        """With `kept`, a weight whose memory is not among those stays in, if training can change it."""
        changes = dict(changes)
        for node in (self.baseline.nodes[it] for it in self.baseline.weights & self.baseline.nodes.keys()):
            parts, weight = changes.pop(node, {}), node.value
            if kept is None or self._splits_model or not is_dense(weight) or weight.data_ptr() in kept:
                parts = {key: it for key, it in parts.items() if key != CONTENT}
            elif weight.requires_grad:
                parts = parts | {CONTENT: None}
            changes |= {node: parts} if parts else {}
        return edits_for(self.baseline, changes)

    def _leave_out_caches(self, edits: Edits) -> list[tuple[Node, Any]]:
        if not self._caches.has_groups:
            return []
        loaders = self.watched.loaders().values()
        streams = self.watched.data_of(it.given for it in loaders if it.is_stream)
        return [
            *self._caches.leave_out(edits, streams.__contains__, _STREAM_CACHE_BYTES, allows_handles=True),
            *self._caches.leave_out(edits, lambda it: it not in streams, _CACHE_BYTES),
        ]

    def _leave_out_larger(self, edits: Edits, size: int) -> list[str]:
        names = []
        for node, parts in edits.items():
            for key in [
                key for key, it in parts.items() if key != IDENTITY and kind_of(it) is not Kind.PLAIN
            ]:
                if not fits_in(self.baseline, {node: {key: parts[key]}}, size, allows_handles=True):
                    parts[key] = LEFT_OUT
                    names.append(name_of(node, key))
        return names

    def _split_lost(
        self, lost: dict[tuple[Node, Any], str], caches: list[tuple[Node, Any]]
    ) -> tuple[set[str], dict[tuple[Node, Any], str]]:
        """The streams and samplers that get such state back by being read again, and what stays lost."""
        replayed, rest = set(), dict(lost)
        for path, loader in self.watched.loaders().items() if lost or caches else ():
            own = self.watched.data_of([loader.given])
            if not loader.is_stream:
                own -= self.watched.data_of([loader.given.dataset, loader.given.collate_fn])
            for place in (it for it in (*lost, *caches) if it[0] in own):
                replayed.update([] if loader.restores_itself else [path])
                rest.pop(place, None)
        return replayed, rest

    def _edited_arrays(self, changes: dict[Node, Parts], edits: Edits) -> dict[str, Any]:
        """Their checksums show which of them are each rank's own."""
        skipped = {*self.baseline.weights, *map(id, self._trainer.lightning_module.buffers())}
        return {
            name_of(node, None): parts[CONTENT]
            for node, parts in changes.items()
            if isinstance(node.value, Tensor | np.ndarray) and id(node.value) not in skipped
            if CONTENT in parts and edits[node].get(CONTENT) is not LEFT_OUT and not self._splits_model
        }

    def _save(self, edits: Edits, copies: bool) -> tuple[StateDict, dict[tuple[Node, Any], str]]:
        snapshot, lost = save(self.baseline, edits)
        copy: Callable[[Tensor], Tensor] = copy_to_cpu if copies else lambda it: it
        return {"tensors": [*map(copy, snapshot["tensors"])], "places": self._files.places()}, lost


def is_in_moment(node: Node, key: Any, value: Any, data: set[Node]) -> bool:
    if node in data or is_generator(node.value):
        return True
    values = value if type(value) is Items else [value]
    return not node.is_summed and all(it is ABSENT or kind_of(it) is Kind.PLAIN for it in values)


def weights_sample(trainer: Trainer) -> int:
    """It tells one draw of the first weights from another."""
    dense = [it for it in trainer.lightning_module.parameters() if is_dense(it) and it.is_contiguous()]
    some = dense[:: 1 + len(dense) // 64]
    return zlib.crc32(repr([array_checksum(it.detach().view(-1)[:256].clone()) for it in some]).encode())
