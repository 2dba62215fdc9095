"""The settings of a worker process that must come before any of the user's code."""

import logging
import os
import warnings

import torch
from threadpoolctl import threadpool_limits

from lightning_byoc.compat.trainer import set_rank
from lightning_byoc.runtime.distributed import DistContext
from lightning_byoc.runtime.write_watch import watch_writes
from lightning_byoc.worker import Worker

# Advice that does not apply here, because the container distributes the data and reduces the metrics.
_NOISE = (
    "does not have many workers",
    "smaller than the logging interval",
    "within local rank has zero length|but local rank has zero length|across ranks is zero",
    "find_unused_parameters=True was specified",
    "sampler has shuffling enabled",
    "was called before the ``update`` method",
    "LeafSpec",
    "reduce_scatter_tensor` is deprecated",
)


def set_up_process(worker: Worker, threads: int | None = None) -> DistContext:
    ranks = DistContext(worker.job.cluster, worker.heartbeat.stopwatch)
    set_rank(ranks.rank)
    watch_writes(worker.workspace)
    # torch and NumPy read their thread counts before this process was forked.
    threads = threads or int(os.environ["OMP_NUM_THREADS"].partition(",")[0])
    threadpool_limits(threads, user_api="blas")
    torch.set_num_threads(threads)
    # Lightning sets this to keep forking safe. It makes every optimizer step look for NVIDIA's library.
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    # Adam's moments for unused inputs decay into denormal numbers, which CPUs handle very slowly.
    torch.set_flush_denormal(True)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for noise in _NOISE:
        warnings.filterwarnings("ignore", f".*({noise})")
    return ranks
