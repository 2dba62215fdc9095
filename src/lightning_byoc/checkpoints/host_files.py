"""The checkpoint files that the hosts hold between them. A host that lacks one is sent it in chunks."""

import shutil
import tempfile
import zipfile
from collections.abc import Collection, Sequence
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist

from lightning_byoc.runtime.distributed import DistContext

_CHUNK_BYTES = 8 * 2**20


class HostFiles:
    """Every rank must call each of these methods. The first rank of each host does the work."""

    def __init__(self, files: list[Path], ranks: DistContext) -> None:
        self._ranks = ranks
        self._held = {file.name: file for file in files} if ranks.local_rank == 0 else {}
        self.names: set[str] = set().union(*ranks.gather(set(self._held)))
        self._is_complete = cache(_is_complete)
        self._received: Path | None = None

    def holders(self, names: Sequence[str]) -> dict[str, int]:
        """For each file of which some host has a complete copy, one rank that has it."""
        ranks = self._ranks
        found = dict[str, int]()
        # Checking reads the file, so the hosts first share that work.
        first, end = (len(names) * rank // ranks.world for rank in (ranks.rank, ranks.rank + ranks.per_host))
        for candidates in (names[first:end], names):
            everyones = ranks.gather([name for name in candidates if name not in found and self._has(name)])
            found |= {name: rank for rank, complete in enumerate(everyones) for name in complete}
        return found

    def fetch(self, names: Collection[str]) -> dict[str, Path]:
        """Where this rank can read the files that it names."""
        ranks = self._ranks
        leader = ranks.rank - ranks.local_rank
        wanted = set().union(*ranks.gather(set(names))[leader : leader + ranks.per_host])
        lacking = ranks.gather(sorted(it for it in wanted if ranks.local_rank == 0 and not self._has(it)))
        holders = self.holders(sorted(set().union(*lacking)))
        for receiver, missing in enumerate(lacking):
            for name in missing:
                if ranks.rank == holders[name]:
                    self._send(self._held[name], receiver)
                elif ranks.rank == receiver:
                    self._held[name] = self._receive(name, holders[name])
        return ranks.gather({name: self._held[name] for name in wanted & self._held.keys()})[leader]

    def close(self) -> None:
        self._ranks.barrier()
        if self._received:
            shutil.rmtree(self._received)

    def _has(self, name: str) -> bool:
        return name in self._held and self._is_complete(self._held[name])

    def _send(self, file: Path, receiver: int) -> None:
        with file.open("rb") as stream:
            while chunk := bytearray(stream.read(_CHUNK_BYTES)):
                dist.send(torch.tensor(len(chunk)), receiver, self._ranks.group)
                dist.send(torch.frombuffer(chunk, dtype=torch.uint8), receiver, self._ranks.group)
        dist.send(torch.tensor(0), receiver, self._ranks.group)

    def _receive(self, name: str, holder: int) -> Path:
        # Not into the checkpoint folder, from which the sync would upload it again.
        self._received = self._received or Path(tempfile.mkdtemp(prefix="byoc-checkpoint-"))
        size = torch.tensor(0)
        with (self._received / name).open("wb") as stream:
            while True:
                dist.recv(size, holder, self._ranks.group)
                if not size:
                    return self._received / name
                dist.recv(chunk := torch.empty(int(size), dtype=torch.uint8), holder, self._ranks.group)
                stream.write(chunk.numpy().data)


def _is_complete(file: Path) -> bool:
    """Each file is a zip archive with checksums, which torch writes but does not read."""
    if not file.suffix:  # before format 4, a pack was the user's file itself
        return True
    try:
        with zipfile.ZipFile(file) as archive:
            return archive.testzip() is None
    except Exception:  # a damaged header can raise nearly anything
        return False
