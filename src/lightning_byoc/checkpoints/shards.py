"""The checkpoint of a split model, in which each rank keeps its own tensors in a shard file.

The planners of `torch.distributed.checkpoint` decide which rank writes which piece, and which pieces a
rank needs on another cluster. Its storage is not used, because that needs a shared disk and unpickles
its index. A shard is a zip archive of raw pieces, and the index is in the `.ckpt` file.
"""

import copy
import zipfile
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.tensor import DTensor

from lightning_byoc.checkpoints.file_names import shard_name
from lightning_byoc.checkpoints.host_files import HostFiles
from lightning_byoc.checkpoints.serialization import GRADIENTS, OWN_KEY, raw_bytes
from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import StateDict

Key = TypeVar("Key")
# A smaller tensor that rank 0 holds stays in the `.ckpt` file, which every host reads anyway.
_SMALL_BYTES = 2**16
_PLACEHOLDER = "This tensor is in the checkpoint's shard files."


@dataclass(frozen=True)
class StoredTensor:
    """A tensor that has not been read yet."""

    files: HostFiles
    checkpoint: str
    shape: Size
    dtype: torch.dtype
    # By its offsets in the tensor: a piece's shape, the rank that wrote it, and its number in that shard.
    pieces: dict[Size, tuple[Size, int, int]]


def map_large_parts(checkpoint: StateDict, change: Callable[[str, Any], Any]) -> StateDict:
    """A copy in which `change` has replaced each weight, gradient and optimizer state, given its key."""

    def changed(prefix: str, values: Any) -> Any:
        if not isinstance(values, dict):
            return change(prefix, values)
        result = copy.copy(values)  # this keeps the layers' versions
        result.update({name: changed(f"{prefix}/{name}", it) for name, it in values.items()})
        return result

    result = checkpoint | {"state_dict": changed("weights", checkpoint["state_dict"])}
    if states := checkpoint.get("optimizer_states"):
        result["optimizer_states"] = [changed(f"optimizer-{n}", it) for n, it in enumerate(states)]
    if gradients := checkpoint.get(GRADIENTS):
        result[GRADIENTS] = changed("gradients", gradients)
    if own := checkpoint.get(OWN_KEY):
        result[OWN_KEY] = own | {"best": own["best"] | {"weights": changed("best", own["best"]["weights"])}}
    return result


def split_off(checkpoint: StateDict, ranks: DistContext) -> tuple[StateDict, deque[Tensor]]:
    """The checkpoint without its large tensors, and this rank's pieces of them. Every rank must call this.

    A meta tensor stands for one that another rank holds.
    """
    values: StateDict = {}
    map_large_parts(checkpoint, values.__setitem__)
    large = ranks.broadcast({key for key, value in values.items() if _goes_to_shards(value)}, 0)
    planner = DefaultSavePlanner(flatten_state_dict=False, dedup_save_to_lowest_rank=True)
    planner.set_up_planner({key: it for key, it in values.items() if key in large and not it.is_meta})
    plans = ranks.gather_on_first(planner.create_local_plan())
    plans = planner.create_global_plan(plans)[0] if plans else []
    index: StateDict = {}
    for rank, plan in enumerate(plans):
        for number, item in enumerate(plan.items):
            data: Any = item.tensor_data
            entry = {"shape": data.size, "dtype": data.properties.dtype, "pieces": {}}
            pieces = index.setdefault(item.index.fqn, entry)["pieces"]
            if data.chunk.sizes.numel():
                pieces[Size(data.chunk.offsets)] = (Size(data.chunk.sizes), rank, number)
    own = deque[Tensor]()
    for item in ranks.scatter(plans).items:
        piece: Any = planner.resolve_data(item)
        # The best weights are copies already, and never change.
        own.append(piece if item.index.fqn.startswith("best/") else copy_to_cpu(piece))
    rest = map_large_parts(checkpoint, lambda key, value: _PLACEHOLDER if key in large else value)
    rest[OWN_KEY] |= {"shards": ranks.world, "index": index}
    return rest, own


def write_shard(pieces: deque[Tensor], stream: BinaryIO) -> None:
    """Each piece is freed as soon as it is written."""
    with zipfile.ZipFile(stream, "w") as archive:
        for number in range(len(pieces)):
            with archive.open(str(number), "w", force_zip64=True) as member:
                member.write(raw_bytes(pieces.popleft()))


def with_stored_tensors(checkpoint: StateDict, name: str, files: HostFiles) -> StateDict:
    stored = {key: StoredTensor(files, name, **entry) for key, entry in checkpoint[OWN_KEY]["index"].items()}
    return map_large_parts(checkpoint, stored.get) if stored else checkpoint


def read_all(checkpoint: StateDict) -> StateDict:
    """For a strategy whose ranks each hold the complete model. Every rank must call this."""
    values: StateDict = {}
    map_large_parts(checkpoint, values.__setitem__)
    return map_large_parts(checkpoint, read_like(values, {}).get)


def read_like(values: dict[Key, Any], layouts: Mapping[Key, Any]) -> dict[Key, Any]:
    """This rank's part of each value, sharded like its tensor in `layouts`. Every rank must call this."""
    result = copy.copy(values)
    sources = {}
    targets = {}
    for number, (name, value) in enumerate(values.items()):
        layout = layouts.get(name)
        is_stored = isinstance(value, StoredTensor)
        if isinstance(layout, Tensor) and layout.is_meta:
            result[name] = layout
            continue
        is_whole = is_stored or type(value) is Tensor
        if isinstance(layout, DTensor) and is_whole and value.shape == layout.shape:
            result[name] = torch.empty_like(layout.detach(), dtype=value.dtype)
        elif is_stored:
            result[name] = torch.empty(value.shape, dtype=value.dtype)
        else:
            continue
        sources[str(number)] = value
        targets[str(number)] = result[name]
    _read(sources, targets, next((it for it in values.values() if isinstance(it, StoredTensor)), None))
    return result


@torch.no_grad()
def _read(sources: StateDict, targets: StateDict, stored: StoredTensor | None) -> None:
    planner = DefaultLoadPlanner(flatten_state_dict=False)
    planner.set_up_planner(targets, metadata.Metadata({key: _describe(it) for key, it in sources.items()}))
    items = planner.create_local_plan().items
    places = {
        item.storage_index: source.pieces[Size(item.storage_index.offset or ())]
        for item in items
        if isinstance(source := sources[item.storage_index.fqn], StoredTensor)
    }
    with ExitStack() as stack:
        shards = {}
        if stored:
            names = {rank: shard_name(stored.checkpoint, rank) for _, rank, _ in places.values()}
            paths = stored.files.fetch(names.values())
            shards = {rank: stack.enter_context(zipfile.ZipFile(paths[it])) for rank, it in names.items()}
        for item in items:
            piece = sources[item.storage_index.fqn]
            if isinstance(piece, StoredTensor):
                shape, rank, number = places[item.storage_index]
                content = bytearray(shards[rank].read(str(number)))
                piece = torch.frombuffer(content, dtype=piece.dtype).view(shape)
            for dimension, offset in enumerate(item.storage_offsets):
                piece = piece.narrow(dimension, offset, item.lengths[dimension])
            planner.resolve_tensor(item).copy_(piece)


def _describe(source: Tensor | StoredTensor) -> metadata.TensorStorageMetadata:
    if isinstance(source, Tensor):
        chunks = [metadata.ChunkStorageMetadata(Size([0] * source.ndim), source.shape)]
    else:
        chunks = [
            metadata.ChunkStorageMetadata(offsets, shape) for offsets, (shape, _, _) in source.pieces.items()
        ]
    return metadata.TensorStorageMetadata(metadata.TensorProperties(source.dtype), source.shape, chunks)


def _goes_to_shards(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout is not torch.strided or value.is_quantized:
        return False
    return isinstance(value, DTensor) or value.is_meta or value.nbytes >= _SMALL_BYTES
