"""`data-group`: the hosts of one instance group prepare the batches for the hosts that train."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from pydantic import PositiveInt

from lightning_byoc.runtime.extension import Extension
from lightning_byoc.runtime.protocols import JobLoader
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.job import Job
from lightning_byoc.sagemaker.scoring import SCORING_TASKS
from lightning_byoc.sagemaker.settings import Settings, read_fields
from lightning_byoc.worker import Worker

if TYPE_CHECKING:
    from lightning_byoc.extensions.data_hosts.client import DataHostClient


@dataclass(frozen=True)
class _Options:
    data_workers: PositiveInt | None = None


class DataHosts(Extension):
    _client: "DataHostClient | None" = None

    def hyperparameters(self, settings: Settings) -> dict[str, Any]:
        return {"data-workers": read_fields(_Options, settings.given).data_workers}

    def check_job(self, job: Job, settings: Settings, processes: int | None) -> None:
        if settings.data_group and settings.task in SCORING_TASKS:
            raise JobError(f"data-group feeds training, and task is '{settings.task}'.")

    def helper_work(self) -> Callable[[Worker], NoReturn]:
        return _serve

    def adapt_loader(self, loader: JobLoader, made_in_epoch: int) -> None:
        if loader.ranks.cluster.data_hosts:
            from lightning_byoc.extensions.data_hosts.client import DataHostClient

            self._client = self._client or DataHostClient(loader.ranks)
            self._client.take_over(loader, made_in_epoch)


def _serve(worker: Worker) -> NoReturn:
    from lightning_byoc.extensions.data_hosts.server import serve_batches

    serve_batches(worker, read_fields(_Options, worker.settings.given).data_workers)


EXTENSION = DataHosts
