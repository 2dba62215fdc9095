"""Where a host listens: on the cluster's network alone, which in a rehearsal is loopback."""

import socket

import psutil

from lightning_byoc.sagemaker.cluster import Cluster
from lightning_byoc.sagemaker.failure import JobError


def is_loopback(address: str) -> bool:
    return address == "localhost" or address.startswith("127.")


def interface_address(interface: str | None) -> str | None:
    entries = psutil.net_if_addrs().get(interface or "", [])
    return next((str(it.address) for it in entries if it.family == socket.AF_INET), None)


def listen(cluster: Cluster, name: str) -> socket.socket:
    """On MASTER_PORT, at the address under which the other hosts know this one."""
    try:
        address = socket.gethostbyname(name)
        # /etc/hosts may give a host's own name a loopback address.
        if is_loopback(address) and not is_loopback(name):
            address = interface_address(cluster.interface) or address
        return socket.create_server((address, cluster.port), backlog=socket.SOMAXCONN)
    except OSError as error:
        raise JobError(f"cannot listen on MASTER_PORT {cluster.port}: {error.strerror}.") from error
