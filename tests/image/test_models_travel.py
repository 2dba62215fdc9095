"""The image and the environment have other versions of Python and torch. Each loads the other's model."""

import os
import shutil

import pytest

from support import SCRIPTS
from support.docker import docker
from support.exports import assert_equal, in_a_new_process
from support.jobs import script
from support.oracle import results_in

pytestmark = pytest.mark.docker
OUTPUTS = "load_model({})(torch.tensor([[0, 1, 2], [4, 4, 3]])).tolist()"


def in_image(image, folder, *arguments):
    options = ["--rm", "--network=none", f"--user={os.getuid()}", f"--volume={folder}:/shared"]
    options += ["--workdir=/shared", "--env=HOME=/tmp", "--env=USER=tester", "--entrypoint=python"]
    return results_in(docker("run", *options, image, *arguments))[0]


def test_a_model_that_the_image_wrote_loads_here(image, tmp_path):
    shutil.copy(SCRIPTS / "portable.py", tmp_path)
    rehearse = ["-m", "lightning_byoc", "rehearse", "--output-dir=out/job", "--", "portable.py"]
    trained = in_image(image, tmp_path, *rehearse)
    assert_equal(in_a_new_process(tmp_path / "out/job", f"report({OUTPUTS.format('MODEL')})"), trained)


def test_a_model_that_was_written_here_loads_in_the_image(image, job):
    done = job(script("portable.py")).succeed()
    code = (
        f"import torch; from lightning_byoc import load_model; print('RESULT', {OUTPUTS.format(repr('.'))})"
    )
    assert_equal(in_image(image, done.model_dir, "-c", code), results_in(done.log)[0])
