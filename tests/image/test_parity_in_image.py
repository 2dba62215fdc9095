"""The image has an older torch and Python than the environment, so the parity suite runs there too."""

import pytest

from support import REPOSITORY, run
from support.docker import docker

pytestmark = [pytest.mark.docker, pytest.mark.xdist_group("parity-in-image")]


def test_the_parity_suite_passes_in_the_image(image):
    with_pytest = "lightning-byoc:parity"
    docker(
        "build", "--tag", with_pytest, "-", input=f"FROM {image}\nRUN pip install pytest hypothesis rich\n"
    )
    options = [
        "--rm",
        "--network=none",
        "--shm-size=1g",
        f"--volume={REPOSITORY}/tests:/opt/program/tests:ro",
    ]
    try:
        done = run(
            "docker", "run", *options, "--entrypoint=pytest", with_pytest, "-q", "--tb=short", "tests/parity"
        )
    finally:
        docker("rmi", with_pytest)
    summary = done.stdout.splitlines()[-1]
    assert "passed" in summary and "skipped" not in summary
