"""The arithmetic of an epoch: which positions in its order each rank takes at each step.

A shard is a set of samples and the ranks that share it. Replicated data is one shard for all ranks;
a ShardedByS3Key channel is one shard per host. Ranks that hold one replica together count as one.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class ShardPlan:
    shard_sizes: tuple[int, ...]
    ranks_per_shard: int
    batch_size: int
    drop_last: bool = False
    # A short step goes to fewer ranks rather than give one of them less than this.
    smallest_batch: int = 1
    # Whether the ranks take a step's samples in turns, as DDP's sampler deals them, and not in runs.
    deals: bool = False
    # Whether an epoch repeats its first samples until all ranks have the same number, as that sampler does.
    repeats: bool = False

    @property
    def stride(self) -> int:
        """How far one step moves through each shard."""
        return self.batch_size * self.ranks_per_shard

    @property
    def is_uneven(self) -> bool:
        return len(set(self.shard_sizes)) > 1 or bool(self.shard_sizes[0] % self.stride)

    def steps_from(self, position: int) -> int:
        left = max(0, self._padded(max(self.shard_sizes)) - position)
        return left // self.stride if self.drop_last else -(-left // self.stride)

    def samples_at(self, position: int) -> int:
        """How many samples all ranks together take in the step that starts here."""
        return sum(self._taken(size, position) for size in self.shard_sizes)

    def span(self, rank: int, position: int) -> range:
        """This rank's part of that step, as positions in its shard's order. It may be empty."""
        shard, rank_in_shard = divmod(rank, self.ranks_per_shard)
        taken = self._taken(self.shard_sizes[shard], position)
        if (self.deals or self.repeats) and taken % self.ranks_per_shard == 0:
            return range(position + rank_in_shard, position + taken, self.ranks_per_shard)
        needed = -(-taken // self.batch_size)
        ranks_used = max(1, needed, min(self.ranks_per_shard, taken // self.smallest_batch))
        if rank_in_shard >= ranks_used:
            return range(0)
        each, extra = divmod(taken, ranks_used)
        start = position + rank_in_shard * each + min(rank_in_shard, extra)
        return range(start, start + each + (rank_in_shard < extra))

    def _taken(self, size: int, position: int) -> int:
        taken = min(self.stride, max(0, self._padded(size) - position))
        return 0 if self.drop_last and taken < self.stride else taken

    def _padded(self, size: int) -> int:
        return size + -size % self.ranks_per_shard if self.repeats else size
