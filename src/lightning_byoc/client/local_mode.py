"""A session for the local mode of SageMaker SDK v2, which needs no AWS account."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import boto3
from sagemaker.local.local_session import LocalSession

_NO_TELEMETRY = {"SchemaVersion": "1.0", "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}


@contextmanager
def local_session(serving_port: int = 8080) -> Iterator[LocalSession]:
    """A session that works with any Compose version, and removes its containers afterwards."""
    # The SDK writes whatever keys it finds into a compose file, so it must not find real ones.
    keys = boto3.Session("local", "local", region_name="us-east-1")
    session = LocalSession(keys, sagemaker_config=_NO_TELEMETRY)
    path = os.environ["PATH"]
    with tempfile.TemporaryDirectory(prefix="byoc-local-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        # Docker's own 64 MB of shared memory is too little for loader workers.
        local = {"local_code": True, "serving_port": serving_port, "container_root": str(scratch)}
        session.config = {"local": local | {"container_config": {"shm_size": "2g"}}}
        if not shutil.which("docker-compose"):
            # The SDK takes `docker compose` only if its version says "v2", but any `docker-compose`.
            (scratch / "docker-compose").write_text('#!/bin/sh\nexec docker compose "$@"\n')
            (scratch / "docker-compose").chmod(0o755)
            os.environ["PATH"] = f"{scratch}{os.pathsep}{path}"
        try:
            yield session
        finally:
            os.environ["PATH"] = path
            _remove_containers(scratch)


def _remove_containers(scratch: Path) -> None:
    """Compose labels each with the folder of its file, which the SDK may have deleted by now."""
    form = '{{.ID}} {{.Label "com.docker.compose.project.working_dir"}}'
    listed = subprocess.run(["docker", "ps", "--all", "--format", form], capture_output=True, text=True)
    for container, _, folder in (line.partition(" ") for line in listed.stdout.splitlines()):
        if Path(folder).is_relative_to(scratch):
            subprocess.run(["docker", "rm", "--force", container], capture_output=True)
