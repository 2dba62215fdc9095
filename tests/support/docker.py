"""Docker's command line, and the programs that some tests need beside it."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from support import REPOSITORY


def docker(*arguments, **keywords):
    return subprocess.run(
        ["docker", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True, **keywords
    ).stdout.strip()


def build(tag, folder=REPOSITORY):
    base = os.environ["BYOC_TEST_BASE"]
    arguments = ["--build-arg", f"BASE_IMAGE={base}", "--build-arg", "TORCH_VARIANT=pypi"]
    docker("build", *arguments, "--tag", tag, folder)
    return tag


def local_mode_containers(image):
    """Only Compose's, because the parity suite may be running a container of the image at the same time."""
    filters = [f"--filter=ancestor={image}", "--filter=label=com.docker.compose.project"]
    return docker("ps", "--all", "--quiet", *filters).split()


def need(program):
    return shutil.which(program) or pytest.skip(f"needs {program} on PATH")


def with_plugins(folder, *plugins):
    """Variables for a Docker client with a config folder, and so logins and plugins, of its own."""
    installed = Path(os.environ.get("BYOC_TEST_PLUGINS", "/usr/libexec/docker/cli-plugins"))
    (folder / "cli-plugins").mkdir(parents=True)
    for plugin in plugins:
        if not (installed / plugin).exists():
            pytest.skip(f"needs {plugin} in the folder that BYOC_TEST_PLUGINS names")
        (folder / "cli-plugins" / plugin).symlink_to(installed / plugin)
    return {"DOCKER_CONFIG": str(folder)}


def small_checkout(folder):
    """build_and_push.sh beside a Dockerfile that takes seconds to push, where the real one takes minutes."""
    folder.mkdir(exist_ok=True)
    shutil.copy(REPOSITORY / "build_and_push.sh", folder)
    (folder / "Dockerfile").write_text("FROM scratch\nARG NOTE\nLABEL note=$NOTE\nCOPY Dockerfile /\n")
    return folder
