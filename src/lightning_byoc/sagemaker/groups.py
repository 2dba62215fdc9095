"""Instance groups: which hosts train, which only prepare batches, and how a job describes that."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lightning_byoc.sagemaker.cluster import Cluster
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.values import convert

_DISTRIBUTION_GROUPS = "sagemaker-distribution-instance-groups"


@dataclass(frozen=True)
class ClusterFacts:
    """One host's view of its job. Every list of hosts is sorted."""

    is_heterogeneous: bool
    host: str
    instance_type: str | None
    group: str | None
    group_hosts: list[str]
    hosts: list[str]
    # Each group's `instance_type` and `hosts`, by its name.
    groups: dict[str, dict[str, object]]
    training_groups: list[str]
    training_hosts: list[str]
    data_hosts: list[str]
    # This host's place among the training hosts, or None if it does not train.
    rank: int | None


def assign_roles(cluster: Cluster, hyperparameters: Mapping[str, str]) -> Cluster:
    """`hyperparameters` includes the platform's own keys."""
    groups = {group.name: group.hosts for group in cluster.groups}
    data_group = convert("data-group", hyperparameters.get("data-group", "null"), str | None)
    training = convert(_DISTRIBUTION_GROUPS, hyperparameters.get(_DISTRIBUTION_GROUPS, "[]"), list[str])
    for key, names in (("data-group", [data_group] if data_group else []), (_DISTRIBUTION_GROUPS, training)):
        if unknown := set(names) - groups.keys():
            raise JobError(
                f"{key} names '{min(unknown)}', but this job's instance groups are {sorted(groups)}."
            )
    if data_group in training:
        raise JobError(f"the group '{data_group}' is both the data-group and one that trains.")
    data_hosts = groups.get(data_group, ())
    chosen = {host for name in training for host in groups[name]} if training else set(cluster.hosts)
    if not chosen.difference(data_hosts):
        raise JobError(f"data-group is '{data_group}', which leaves no host to train.")
    idle = tuple(host for host in cluster.hosts if host not in chosen and host not in data_hosts)
    return replace(cluster, data_hosts=data_hosts, idle_hosts=idle)


def facts_of(cluster: Cluster) -> ClusterFacts:
    own = next((group for group in cluster.groups if cluster.current_host in group.hosts), None)
    training = set(cluster.training_hosts)
    return ClusterFacts(
        is_heterogeneous=len(cluster.groups) > 1,
        host=cluster.current_host,
        instance_type=cluster.instance_type or (own.instance_type if own else None),
        group=own.name if own else None,
        group_hosts=list(own.hosts if own else cluster.hosts),
        hosts=list(cluster.hosts),
        groups={g.name: {"instance_type": g.instance_type, "hosts": list(g.hosts)} for g in cluster.groups},
        training_groups=[group.name for group in cluster.groups if training.intersection(group.hosts)],
        training_hosts=list(cluster.training_hosts),
        data_hosts=list(cluster.data_hosts),
        rank=cluster.node_rank if cluster.trains else None,
    )
