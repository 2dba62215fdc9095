"""Check a job's hyperparameters against its recipe, as the container will, without running anything."""

import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path

from lightning_byoc.client.request import Request
from lightning_byoc.contract.cluster import Cluster
from lightning_byoc.contract.failure import Failure, JobError
from lightning_byoc.contract.groups import assign_roles
from lightning_byoc.contract.job import Channel, Job, split_platform_keys
from lightning_byoc.contract.settings import Settings
from lightning_byoc.contract.values import by_canonical_name
from lightning_byoc.launch.checks import check_channels, check_ranks
from lightning_byoc.launch.script import find_script


def check(request: Request, more: Mapping[str, str] | None = None) -> None:
    """`more` adds hyperparameters to the request's."""
    root = Path("/opt/ml")
    given = by_canonical_name({**request.hyperparameters, **(more or {})})
    hyperparameters, platform = split_platform_keys(given)
    channels = {
        name: Channel(root / "input" / "data" / name, name in request.sharded) for name in request.channels
    }
    cluster = assign_roles(Cluster(tuple(sorted(request.host_names)), groups=request.groups), given)
    cluster = replace(cluster, current_host=cluster.training_hosts[0])
    job = Job(
        cluster,
        root,
        root,
        channels,
        hyperparameters,
        platform=platform,
        source_dir=request.source_dir or root,
    )
    if find_script(job):
        return
    settings = Settings.read(hyperparameters)
    check_channels(job, settings)
    # Without processes-per-host, the count of ranks depends on GPUs that only the instances know.
    if settings.processes_per_host:
        check_ranks(job, settings, settings.processes_per_host)
    # The other tasks take their recipe from the trained model, or need none.
    if settings.task != "fit":
        return
    # Importing Lightning takes seconds, which the checks above need not wait for.
    from lightning_byoc.training.binding import bind

    try:
        # A recipe may print as it is imported, and stdout may be a request in JSON.
        with redirect_stdout(sys.stderr):
            bind(job)
    except ModuleNotFoundError as error:
        print(
            f"Warning: the recipe's own hyperparameters are not checked, because '{error.name}' is not "
            "installed here. The image or requirements.txt must provide it.",
            file=sys.stderr,
        )
    except JobError:
        raise
    except Exception as error:
        raise JobError(str(Failure.from_exception(error, "the recipe cannot be imported"))) from error
