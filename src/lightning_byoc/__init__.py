"""A SageMaker training container for PyTorch Lightning."""

from os import PathLike
from typing import TYPE_CHECKING, Any

from lightning_byoc.sagemaker.cluster import find_root, parse_cluster, read_config
from lightning_byoc.sagemaker.groups import ClusterFacts, facts_of
from lightning_byoc.sagemaker.job import read_job
from lightning_byoc.sagemaker.log_lines import OBJECTIVE, metric_definitions

if TYPE_CHECKING:
    from lightning import LightningModule

__all__ = ["OBJECTIVE", "ClusterFacts", "describe_cluster", "load_model", "metric_definitions"]


def describe_cluster() -> ClusterFacts:
    """What `task=describe` prints. Outside a job, this machine is the only host."""
    root = find_root()
    cluster = parse_cluster(read_config(root, "resourceconfig.json"))
    return facts_of(read_job(root, cluster, {}, {}).cluster if root else cluster)


def load_model(path: str | PathLike[str], **arguments: Any) -> "LightningModule":
    """Load a job's model, from its folder or `model.tar.gz`, on the CPU and in eval mode.

    `arguments` replace recorded constructor arguments. Loading unpickles the model and runs its
    code, so load only models that you trust.
    """
    # Imported here so that importing the package does not wait for Lightning.
    from lightning_byoc.inference.load import load

    return load(path, arguments)
