"""A trainer's end of the data hosts: it asks for batches ahead of time, and takes them in order.

Data hosts keep no position. A request holds the indices and the seed of one batch, so the batch is the
one that this rank would have loaded itself, and a resumed job simply asks from another place.
"""

import itertools
import json
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
import zmq

from lightning_byoc.data.batches import BatchRequest, BatchRequests, Loaded
from lightning_byoc.data.indexed_loader import IndexedLoader
from lightning_byoc.extensions.data_hosts.codec import Codec
from lightning_byoc.extensions.data_hosts.dataset_watch import DatasetWatch
from lightning_byoc.runtime import device
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.protocols import JobLoader
from lightning_byoc.sagemaker.failure import JobError

# How many batches each data worker has on order, over all trainers. This bounds the memory on both sides.
_AHEAD = 2


def endpoints_key(host: str) -> str:
    return f"byoc/feed/{host}"


class DataHostClient:
    def __init__(self, ranks: DistContext) -> None:
        """Waits for the data hosts. The supervisors name one that never comes."""
        hosts = [json.loads(ranks.store.get(endpoints_key(host))) for host in ranks.cluster.data_hosts]
        endpoints = [endpoint for turn in itertools.zip_longest(*hosts) for endpoint in turn if endpoint]
        self._window = max(_AHEAD, -(-_AHEAD * len(endpoints) // ranks.world))
        self._socket = zmq.Context().socket(zmq.DEALER)
        self._socket.linger = 0
        # Requests go round the workers, and each rank starts at another one.
        first = ranks.rank * len(endpoints) // ranks.world
        for endpoint in endpoints[first:] + endpoints[:first]:
            self._socket.connect(endpoint)
        self._numbers, self._job_id = itertools.count(), ranks.cluster.job_id.encode()

    def take_over(self, loader: JobLoader, made_in_epoch: int) -> None:
        """The data hosts call `train_dataloader` as it was called here, in the same epoch."""
        if not isinstance(loader, IndexedLoader):
            raise JobError("data-group needs the train data as a DataLoader over a map-style dataset.")
        about = {"made_in_epoch": made_in_epoch, "size": loader.order.size}
        pin = loader.original.pin_memory and device.has_gpu()
        watch, by_itself = DatasetWatch(loader), loader.load

        def load(requests: BatchRequests) -> Iterator[Loaded]:
            if watch.has_changed():
                return by_itself(requests)
            return self._load(
                iter(requests), loader.batches.__getitem__, about | {"epoch": loader.epoch}, pin, watch
            )

        loader.load = load

    def _load(
        self,
        requests: Iterator[BatchRequest],
        locally: Callable[[BatchRequest], Loaded],
        about: dict[str, Any],
        pin: bool,
        watch: DatasetWatch,
    ) -> Iterator[Loaded]:
        """`about` tells the data hosts which loader is meant."""
        codec, ordered, arrived = Codec(pin), deque[tuple[bytes, BatchRequest]](), dict[bytes, Any]()
        own = None
        while True:
            for request in itertools.islice(requests, self._window - len(ordered)):
                ordered.append((number := str(next(self._numbers)).encode(), request))
                arrived[number] = None
                message = about | {"indices": request.indices, "seed": request.seed}
                encoded = json.dumps(message, default=_plain_index).encode()
                self._socket.send_multipart([self._job_id, number, encoded])
            if not ordered:
                return
            if own is not None and watch.has_changed_in_epoch(is_last=len(ordered) == 1):
                yield from map(locally, itertools.chain((request for _, request in ordered), requests))
                return
            number, request = ordered.popleft()
            # The first batch is loaded here too. It shows the codec which classes a batch is made of.
            if is_first := own is None:
                own = locally(request)
                codec.encode(own[0])
            while arrived[number] is None:
                answered, *frames = self._socket.recv_multipart(copy=False)
                # Anything else was ordered for an epoch that ended early.
                if answered.bytes in arrived:
                    arrived[answered.bytes] = frames
            batch = codec.decode(arrived.pop(number))
            # A transform with an unseeded generator of its own never gives the same batch twice.
            if is_first and not _alike(batch, own[0]) and _alike(locally(request)[0], own[0]):
                raise JobError(
                    "the data hosts' batch differs from the one that this host loads. The dataset depends "
                    "on what only a training host has, or the files differ. Leave out data-group."
                )
            if is_first:
                watch.look()  # loading may have filled a cache
            yield batch, request.weight.samples, request.weight.total


def _plain_index(index: Any) -> Any:
    if not hasattr(index, "tolist"):
        raise JobError(f"the sampler gives a {type(index).__name__}, which cannot be sent to a data host.")
    return index.tolist()


def _alike(theirs: Any, ours: Any) -> bool:
    """Another kind of CPU may round differently."""
    if all(bytes(a) == bytes(b) for a, b in zip(Codec().encode(theirs), Codec().encode(ours), strict=False)):
        return True
    with suppress(AssertionError, TypeError):
        torch.testing.assert_close(theirs, ours, check_device=False, equal_nan=True)
        return True
    return False
