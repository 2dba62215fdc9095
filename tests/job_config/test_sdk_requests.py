"""What SDK 2.257.7 and 3.27.0 send for one job, in each of their ways, runs as that job.

sdk_requests.json holds the hyperparameters and channels of the recorded requests. For a tuning request
they are one trial's.
"""

import json
from pathlib import Path

import pytest

from lightning_byoc.sagemaker.archives import files_under, pack
from support import RECIPES
from support.jobs import listing

REQUESTS = json.loads(Path(__file__).with_name("sdk_requests.json").read_text())
DISTRIBUTIONS = {
    "v2-train-pytorch-mpi": "mpi",
    "v2-train-pytorch-pytorchddp": "smdistributed.dataparallel (or pytorchddp)",
    "v2-train-pytorch-torch-distributed": "torch_distributed",
}


@pytest.mark.parametrize("name", REQUESTS)
def test_the_request_is_understood(job, tmp_path, request, name):
    hyperparameters, distributions = REQUESTS[name]["hyperparameters"], REQUESTS[name]["channels"]
    shards = listing(tmp_path / "train", range(100), range(100, 130))
    sharded = distributions["train"] == "ShardedByS3Key"
    channels = dict.fromkeys(distributions, RECIPES) | {"train": shards if sharded else shards[0]}
    recipe = "typed.py" if "code" in channels else RECIPES / "typed.py"
    if source := hyperparameters.get("sagemaker_submit_directory"):
        s3, recipe = request.getfixturevalue("aws").client("s3"), "typed.py"
        pack(files_under(RECIPES), tmp_path / "source.tar.gz")
        s3.create_bucket(Bucket="byoc-bucket")
        s3.upload_file(tmp_path / "source.tar.gz", "byoc-bucket", json.loads(source).split("/", 3)[3])
    done = job(hyperparameters | {"recipe": recipe}, hosts=2, channels=channels).succeed()
    assert done.config["arguments"] == {
        "learning_rate": 1e-5,
        "optimizer": "adam",
        "amp": True,
        "resume": None,
        "layers": [64, 32],
        "cfg": {"a": "b"},
        "tag": "007",
    }
    assert (len(done.seen("train")), done.config["step"]) == ((3 * 130, 6) if sharded else (3 * 100, 3))
    assert (
        name not in DISTRIBUTIONS or f"The {DISTRIBUTIONS[name]} distribution runs as PyTorch DDP" in done.log
    )


def test_mpis_processes_per_host_is_honoured(job):
    flags = {"sagemaker_mpi_enabled": "true", "sagemaker_mpi_num_of_processes_per_host": "2"}
    done = job(flags | {"recipe": RECIPES / "probe.py", "epochs": 1}).succeed()
    assert {rank for _, _, rank, _ in done.seen("train")} == {0, 1}
