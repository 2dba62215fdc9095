"""A data host: set the recipe's data up once, then load batches for the trainers on every core."""

import hmac
import json
import os
import signal
from collections.abc import Iterator
from functools import partial
from typing import Any, NoReturn

import zmq
from lightning import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.data import DataLoader, IterableDataset

from lightning_byoc.compat.loop_state import set_epoch
from lightning_byoc.data.batches import Batches, start_worker
from lightning_byoc.data.sampler import EpochSampler
from lightning_byoc.extensions.data_hosts.client import endpoints_key
from lightning_byoc.extensions.data_hosts.codec import Codec
from lightning_byoc.frontends.recipe import resolve_recipe
from lightning_byoc.inference.prediction.scorer import defines
from lightning_byoc.runtime.distributed import open_store
from lightning_byoc.runtime.seeds import derive_seed, seed_all, seeded
from lightning_byoc.sagemaker.addresses import interface_address
from lightning_byoc.sagemaker.cluster import usable_cores
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.log_lines import say
from lightning_byoc.sagemaker.settings import Settings
from lightning_byoc.training.process import set_up_process
from lightning_byoc.worker import Worker

_REQUEST_LIMIT = 64 * 2**20


def serve_batches(worker: Worker, workers: int | None) -> NoReturn:
    """The supervisor ends this when the trainers have finished."""
    # Forking after a multi-threaded operation can hang the child.
    set_up_process(worker, threads=1)
    job, heartbeat = worker.job, worker.heartbeat
    recipe = resolve_recipe(job)
    model, data = recipe.build()
    # Data modules often read `self.trainer`, so they get one, though it never runs.
    trainer = Trainer(accelerator="cpu", devices=1, logger=False, max_epochs=recipe.settings.epochs)
    trainer.strategy.connect(model)
    trainer.state.fn = TrainerFn.FITTING
    model.trainer = data.trainer = trainer
    data.prepare_data()
    seed_all(derive_seed(recipe.settings.seed, "setup"))
    data.setup(stage=TrainerFn.FITTING)
    server = _Server(data if defines(type(data), "train_dataloader") else model, recipe.settings, worker)
    workers = workers or usable_cores()
    # A DataLoader forks the workers, runs the recipe's worker_init_fn, and passes on their errors and deaths.
    start = partial(start_worker, server.loader.worker_init_fn)
    running = iter(DataLoader(server, None, num_workers=workers, worker_init_fn=start, in_order=False))
    endpoints = [next(running) for _ in range(workers)]
    open_store(job.cluster, hosting=False).set(endpoints_key(job.cluster.current_host), json.dumps(endpoints))
    print(f"Preparing batches for the training hosts in {workers} process(es).", flush=True)
    heartbeat.beat()
    next(running)
    raise AssertionError("a data worker returned")


class _Server(IterableDataset[str]):
    """Each worker yields its address, and then serves until it fails."""

    def __init__(self, owner: Any, settings: Settings, worker: Worker) -> None:
        self._owner, self._settings, self._heartbeat = owner, settings, worker.heartbeat
        self._job_id = worker.job.cluster.job_id.encode()
        self._make_loader(0)

    def enter_worker(self) -> None:
        self._batches.enter_worker()

    def __iter__(self) -> Iterator[str]:
        router = zmq.Context().socket(zmq.ROUTER)
        router.maxmsgsize = _REQUEST_LIMIT
        # The trainers bound what is on order. At a limit of its own, this socket would drop answers.
        router.sndhwm = 0
        router.bind(f"tcp://{interface_address(os.environ['GLOO_SOCKET_IFNAME'].partition(',')[0])}:*")
        signal.signal(signal.SIGALRM, self._give_up)
        yield router.getsockopt_string(zmq.LAST_ENDPOINT)
        has_warned = False
        while True:
            match router.recv_multipart():
                case [trainer, job_id, number, request] if hmac.compare_digest(job_id, self._job_id):
                    frames = Codec().encode(self._load(json.loads(request)))
                    router.send_multipart([trainer, number, *frames], copy=False)
                case _ if not has_warned:
                    has_warned = True
                    say("Warning: a request for data was turned away, because it is not from this job.")

    def _load(self, request: dict[str, Any]) -> Any:
        # A little before the trainers would be called stuck, so that the stack shown is this one.
        signal.setitimer(signal.ITIMER_REAL, min(0.9 * self._settings.stall_timeout, 1e8))
        self._heartbeat.beat()
        if request["made_in_epoch"] != self._made_in_epoch:
            self._make_loader(request["made_in_epoch"])
            self.enter_worker()
        if request["size"] != self._size:
            raise JobError(
                f"this data host has {self._size} training samples, and the trainers have {request['size']}. "
                "Give every instance group the same channels."
            )
        self._enter(request["epoch"])
        batch = self._batches.load(request["indices"], request["seed"])
        signal.setitimer(signal.ITIMER_REAL, 0)
        return batch

    def _make_loader(self, epoch: int) -> None:
        self._enter(epoch)
        with seeded(derive_seed(self._settings.seed, "loader", epoch)):
            self.loader = self._owner.train_dataloader()
        if not isinstance(self.loader, DataLoader) or isinstance(self.loader.dataset, IterableDataset):
            raise JobError(
                "data-group needs train_dataloader to return one DataLoader over a map-style dataset."
            )
        self.dataset, self._batches = self.loader.dataset, Batches(self.loader)
        self._made_in_epoch, self._size = epoch, EpochSampler(self.loader, self._settings.seed).size

    def _enter(self, epoch: int) -> None:
        set_epoch(self._owner.trainer, epoch)

    def _give_up(self, _number: int, frame: Any) -> None:
        where = f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
        seconds = self._settings.stall_timeout
        raise TimeoutError(f"loading a batch is stuck, within {seconds:g} s (stall-timeout), at {where}")
