"""Choose how the ranks share one of the user's loaders."""

from typing import Any

from lightning.fabric.utilities.data import sized_len
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from lightning_byoc.compat.loops import with_sampler
from lightning_byoc.data.loaders import IndexedLoader, Loader
from lightning_byoc.data.sampler import EpochSampler, RankSampler
from lightning_byoc.data.shard_plan import ShardPlan
from lightning_byoc.data.sharding import is_sharded
from lightning_byoc.data.stream_loader import StreamLoader, is_stateful
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.settings import Settings


def distribute(
    loader: Any, split: str, job: Job, settings: Settings, ranks: DistContext, seed: int, may_split: bool
) -> Loader:
    """`split` is train, validation or test. Every rank must call this.

    `may_split` is the Trainer's `use_distributed_sampler`.
    """
    training = split == "train"

    def stream(source: Any) -> Loader:
        lengths = ranks.gather(sized_len(source))
        steps = None if None in lengths else max(filter(None, lengths), default=0)
        return StreamLoader(source, ranks, training, steps, seed)

    is_iterable = not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset)
    if is_iterable or _is_used_as_it_is(loader, may_split, ranks):
        if training and ranks.world > 1:
            kind = "is an iterable" if is_iterable else "has a loader or a sampler that is used as it is"
            ranks.print(f"The training data {kind}, so it must give each rank its own samples.")
        return stream(loader)

    _check_classes(loader.dataset, split, ranks)
    order = EpochSampler(loader, seed)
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
        _check_own_split(order, ranks.replica % replicas, replicas)
        return stream(loader)
    if not _iterates_plainly(loader):
        rebuilt = stream(_rebuilt(loader, RankSampler(order, ranks.replica % replicas, replicas)))
        rebuilt.order = order
        return rebuilt

    def shard_sizes(size: int) -> tuple[int, ...]:
        # Every rank drops the same tail that one process would, so metrics do not depend on the cluster.
        size -= size % order.batch_size if order.drop_last and not training else 0
        return _shard_sizes(ranks.gather(size), ranks_per_shard, split, ranks)

    plan = ShardPlan(
        shard_sizes(size),
        replicas,
        order.batch_size,
        drop_last=order.drop_last and training,
        # Batch normalisation cannot train on one sample.
        smallest_batch=order.batch_size if order.drop_last else min(order.batch_size, 2 if training else 1),
    )
    if training:
        _check_training(plan, ranks)
    return IndexedLoader(loader, order, plan, shard_sizes, ranks, training, seed)


def _iterates_plainly(loader: DataLoader[Any]) -> bool:
    """torchdata's loader only adds a position to torch's, and the job keeps that itself."""
    return type(loader).__iter__.__module__.partition(".")[0] in ("torch", "torchdata")


def _is_used_as_it_is(loader: DataLoader[Any], may_split: bool, ranks: DistContext) -> bool:
    samplers = [loader.sampler, loader.batch_sampler]
    if type(loader.sampler) is DistributedSampler and _iterates_plainly(loader):
        return False
    if not may_split and ranks.world > 1:
        return True
    knows_ranks = any(hasattr(sampler, "num_replicas") for sampler in samplers)
    is_unusual = knows_ranks or (ranks.world == 1 and not _iterates_plainly(loader))
    return is_unusual and (is_stateful(loader) or not may_split)


def _check_own_split(order: EpochSampler, rank: int, replicas: int) -> None:
    """Each rank will read whatever its sampler gives."""
    if order.own_split:
        if order.own_split not in ((rank, replicas), (None, replicas)):
            raise JobError(
                f"the sampler {order.name} splits data among {order.own_split[1]} ranks, but it is not set "
                f"up for rank {rank} of the {replicas} that share this data. Leave that to the container."
            )
    elif replicas > 1:
        raise JobError(f"the sampler {order.name} has no __len__, so ranks cannot share it.")


def _rebuilt(loader: DataLoader[Any], sampler: RankSampler) -> DataLoader[Any]:
    """A loader with an `__iter__` of its own must do its own loading."""
    refusal = f"{type(loader).__name__} overrides __iter__, so ranks cannot share it"
    if sampler.order.of_batches:
        raise JobError(f"{refusal} unless it has a batch_size and no batch sampler of its own.")
    try:
        return with_sampler(loader, sampler)
    except Exception as error:
        raise JobError(f"{refusal} unless Lightning can build it again with another sampler.") from error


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
