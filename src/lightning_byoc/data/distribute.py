"""Choose how the ranks share one of the user's loaders."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, Dataset, IterableDataset

from lightning_byoc.compat.data import has_own_iterator, with_sampler
from lightning_byoc.data.indexed_loader import IndexedLoader
from lightning_byoc.data.loaders import Loader
from lightning_byoc.data.sampler import DISTRIBUTED, EpochSampler, RankSampler
from lightning_byoc.data.shard_plan import ShardPlan
from lightning_byoc.data.sharding import host_folders, is_sharded, rank_with_other_samples
from lightning_byoc.data.stream_loader import StreamLoader, is_stateful
from lightning_byoc.runtime.distributed import DistContext, Written
from lightning_byoc.runtime.lessons import Lesson
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.settings import Settings

_NOT_REBUILT = (
    "{} overrides __iter__, so ranks cannot share it unless it has a batch_size, no batch sampler of its "
    "own, and a constructor that Lightning can call with another sampler."
)


@dataclass(frozen=True)
class Distribution:
    """What the loaders of one Trainer are shared by."""

    job: Job
    settings: Settings
    ranks: DistContext
    seed: int
    # The same, unless the script has given this rank a seed of its own.
    rank_seed: int
    # The Trainer's `use_distributed_sampler`.
    may_split: bool
    # Whether a DistributedSampler decides the order itself.
    follows_ddp: bool


def distribute(loader: Any, split: str, how: Distribution, is_whole: bool) -> Loader:
    """`split` is train, validation or test. Every rank must call this."""
    training = split == "train"
    job, settings, ranks, seed = how.job, how.settings, how.ranks, how.seed
    # Nothing that stock Lightning runs on one device is refused there.
    is_stock = ranks.is_one_device

    def stream(source: Any) -> Loader:
        made = StreamLoader(source, ranks, training, how.rank_seed, host_folders(job))
        if is_whole:
            made.run_whole()
        return made

    is_iterable = not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)
    if is_iterable or _is_used_as_it_is(loader, how.may_split, ranks):
        return stream(loader)
    if is_stock and (getattr(loader.sampler, "num_replicas", 1) != 1 or not sized_len(loader)):
        return stream(loader)

    _check_classes(loader.dataset, split, ranks)
    order = EpochSampler(loader, seed, how.follows_ddp)
    if order.own_split or not order.has_length:
        size = sized_len(loader.dataset) or 0
    else:
        size = order.size if training else len(order.for_epoch(0))
    sharded = is_sharded(loader.dataset, size, job, settings, ranks)
    ranks_per_shard = ranks.per_host if sharded else ranks.world
    if ranks_per_shard % ranks.model_parallel_size:
        raise JobError(
            f"{ranks.model_parallel_size} ranks share each batch, so with a ShardedByS3Key channel they must "
            f"be on one host, and a host runs {ranks.per_host} process(es). Use FullyReplicated."
        )
    replicas = ranks_per_shard // ranks.model_parallel_size
    if order.own_split or not order.has_length:
        if not (is_stock or (is_whole and not order.own_split)):
            _check_own_split(order, ranks.replica % replicas, replicas, ranks)
        return stream(loader)
    # A validation that runs whole may be shared later.
    stays_whole = any(map(ranks.has_learnt, (Lesson.WHOLE_TRAINING, Lesson.WHOLE_VALIDATION)))
    may_be_shared = not is_whole or (split == "validation" and not stays_whole)
    if ranks.world > 1 and ranks.written is not Written.FOR_DDP and may_be_shared:
        _check_samples(loader.dataset, split, job, ranks_per_shard, ranks)
    if has_own_iterator(loader):
        sampler = (
            RankSampler(order, 0, 1) if is_whole else RankSampler(order, ranks.replica % replicas, replicas)
        )
        if (rebuilt := _rebuilt(loader, sampler)) is None:
            if not (is_stock or is_whole):
                lesson = Lesson.WHOLE_TRAINING if ranks.acts_as_one_device else None
                ranks.peers.lessons.learn(lesson, _NOT_REBUILT.format(type(loader).__name__))
            return stream(loader)
        made = stream(rebuilt)
        made.order = order
        return made
    # Batches that the dataset has made itself cannot be joined into a global one.
    if is_whole and training and loader.batch_sampler is None:
        replicas = 1
    # Stock DDP drops a last batch only after it has made the ranks even.
    is_ddps = how.follows_ddp and ranks.written is Written.FOR_DDP
    repeats = ranks.has_learnt(Lesson.EQUAL_BATCHES) or (is_ddps and order.drop_last)

    def shard_sizes(size: int) -> tuple[int, ...]:
        # Every rank drops the same tail that one process would, so metrics do not depend on the cluster.
        size -= size % order.batch_size if order.drop_last and not (training or repeats) else 0
        return _shard_sizes(ranks.gather(size), ranks_per_shard, split, ranks)

    plan = ShardPlan(
        shard_sizes(size),
        replicas,
        order.batch_size,
        drop_last=order.drop_last and (training or repeats),
        # Batch normalisation cannot train on one sample.
        smallest_batch=order.batch_size if order.drop_last else min(order.batch_size, 2 if training else 1),
        deals=is_ddps,
        repeats=repeats and not is_whole,
    )
    if training:
        _check_training(plan, ranks)
    indexed = IndexedLoader(loader, order, plan, shard_sizes, ranks, training, how.rank_seed)
    indexed.is_whole = is_whole
    return indexed


def _is_used_as_it_is(loader: DataLoader[Any], may_split: bool, ranks: DistContext) -> bool:
    samplers = [loader.sampler, loader.batch_sampler]
    if type(loader.sampler) in DISTRIBUTED and not has_own_iterator(loader):
        return False
    if not may_split and ranks.world > 1:
        return True
    knows_ranks = any(hasattr(sampler, "num_replicas") for sampler in samplers)
    is_unusual = knows_ranks or (ranks.world == 1 and has_own_iterator(loader))
    return is_unusual and (is_stateful(loader) or not may_split)


def _check_own_split(order: EpochSampler, rank: int, replicas: int, ranks: DistContext) -> None:
    """Each rank will read whatever its sampler gives."""
    if order.own_split:
        if order.own_split not in ((rank, replicas), (None, replicas)):
            raise JobError(
                f"the sampler {order.name} splits data among {order.own_split[1]} ranks, but it is not set "
                f"up for rank {rank} of the {replicas} that share this data. Leave that to the container."
            )
    elif replicas > 1:
        lesson = Lesson.WHOLE_TRAINING if ranks.acts_as_one_device else None
        ranks.peers.lessons.learn(
            lesson, f"the sampler {order.name} has no __len__, so ranks cannot share it."
        )


def _rebuilt(loader: DataLoader[Any], sampler: RankSampler) -> DataLoader[Any] | None:
    """A loader with an `__iter__` of its own must do its own loading."""
    with suppress(Exception):
        return None if sampler.order.of_batches else with_sampler(loader, sampler)
    return None


def _check_samples(dataset: Any, split: str, job: Job, ranks_per_shard: int, ranks: DistContext) -> None:
    if len(set(ranks.gather(sized_len(dataset)))) > 1 and ranks_per_shard == ranks.world:
        return  # the sizes get an error of their own
    if (rank := rank_with_other_samples(dataset, job, ranks_per_shard, ranks)) is not None:
        lesson = Lesson.WHOLE_TRAINING if split == "train" else Lesson.WHOLE_VALIDATION
        ranks.peers.lessons.learn(
            lesson if ranks.acts_as_one_device else None,
            f"{ranks.host_of(rank)} (rank {rank}) has other {split} samples than the ranks that it shares "
            "them with, or has them in another order. Seed whatever makes, splits or shuffles the dataset.",
        )


def _check_classes(dataset: Any, split: str, ranks: DistContext) -> None:
    """ImageFolder numbers the folders that it finds, so a host that lacks one shifts the rest."""
    everyones = ranks.gather(_class_numbers(dataset))
    for rank, numbers in enumerate(everyones):
        if missing := sorted(set().union(*everyones) - numbers.keys(), key=str):
            raise JobError(
                f"{ranks.host_of(rank)} has no {split} samples of the class {missing[0]!r}, so it "
                "would number the classes differently. Make the channel FullyReplicated, or give the "
                "dataset a fixed list of classes."
            )


def _class_numbers(dataset: Any) -> dict[str, int]:
    if isinstance(numbers := getattr(dataset, "class_to_idx", None), dict):
        return numbers
    # A Subset, a ConcatDataset or the user's own wrapper keeps the real dataset in an attribute.
    attributes = getattr(dataset, "__dict__", {})
    inner = [it for it in (*attributes.values(), *attributes.get("datasets", ())) if isinstance(it, Dataset)]
    return {name: number for it in inner if it is not dataset for name, number in _class_numbers(it).items()}


def _shard_sizes(sizes: list[int], ranks_per_shard: int, split: str, ranks: DistContext) -> tuple[int, ...]:
    for rank, size in enumerate(sizes):
        first = rank - rank % ranks_per_shard
        if size != sizes[first]:
            raise JobError(
                f"{ranks.host_of(rank)} (rank {rank}) has {size} {split} samples, but {ranks.host_of(first)} "
                f"(rank {first}) has {sizes[first]}. Only a ShardedByS3Key channel may differ between hosts."
            )
    return tuple(sizes[::ranks_per_shard])


def _check_training(plan: ShardPlan, ranks: DistContext) -> None:
    sizes = plan.shard_sizes
    hosts = ranks.cluster.training_hosts
    if not any(sizes) and ranks.runs_script:
        return  # the fit may only restore a checkpoint, and otherwise fails as it ends
    if not any(sizes):
        raise JobError("the training data has no samples.")
    if 0 in sizes:
        raise JobError(f"{hosts[sizes.index(0)]} has no samples: its files of the sharded channel hold none.")
    if not plan.steps_from(0):
        raise JobError(
            f"drop_last leaves no step: one takes {plan.stride} samples, and there are {max(sizes)}."
        )
    if len(set(sizes)) > 1 and ranks.rank == 0:
        least, most = (f"{size} on {hosts[sizes.index(size)]}" for size in (min(sizes), max(sizes)))
        print(
            f"Shards are uneven, with samples from {least} to {most}. A host that runs out joins the "
            "remaining steps with no weight, so no sample is dropped or repeated.",
            flush=True,
        )
