"""The flags of `train.py` and `byoc train`, and the job that they describe together with /opt/ml."""

from collections.abc import Sequence
from pathlib import Path

from lightning_byoc.sagemaker import flags
from lightning_byoc.sagemaker.cluster import Cluster, find_root
from lightning_byoc.sagemaker.groups import assign_roles
from lightning_byoc.sagemaker.job import Channel, Job, read_job
from lightning_byoc.sagemaker.values import by_canonical_name


class CommandLine:
    def __init__(self, arguments: Sequence[str]) -> None:
        description = "Train as one host of a SageMaker job or, without one, on this machine."
        parser = flags.job_parser("train", description)
        flags.add_output_dir(parser)
        self.arguments = arguments
        self._options, self._words = parser.parse_known_args(arguments)
        self.aws_secrets: list[str] = self._options.aws_secret
        sagemaker_root = find_root()
        self.on_laptop = sagemaker_root is None
        self.root: Path = sagemaker_root or self._options.output_dir

    def read_job(self, cluster: Cluster) -> Job:
        root, hyperparameters = self.root, flags.hyperparameter_flags(self._words)
        if not self.on_laptop:
            named = flags.channel_flags(self._options.channel).items()
            folders = {name: flags.channel_folder(name, location) for name, location in named}
            return read_job(root, cluster, hyperparameters, folders)
        folders = flags.laptop_channels(self._options.channel, hyperparameters)
        channels = {name: Channel(folder) for name, folder in folders.items()}
        given = by_canonical_name(hyperparameters)
        cluster = assign_roles(cluster, given)
        return Job(cluster, root, root / "checkpoints", channels, given, name=root.name, on_laptop=True)
