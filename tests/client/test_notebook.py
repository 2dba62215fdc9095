"""The committed notebook, every cell, against moto and the SDK's real local mode."""

import gzip
import json
import re
import shutil
import struct

import nbformat
import pytest
from nbclient import NotebookClient

from lightning_byoc import metric_definitions
from support import REPOSITORY, SAMPLE, SCRIPTS, free_port, in_archive, run
from support.aws import ROLE, refusal
from support.docker import docker, local_mode_containers, small_checkout, with_plugins

pytestmark = pytest.mark.slow
NOTEBOOK = REPOSITORY / "training_script.ipynb"
# The SDK would ask the real STS, whatever the endpoint is.
STS_PATCH = """
import os, sagemaker.session
sagemaker.session.sts_regional_endpoint = lambda region: os.environ["AWS_ENDPOINT_URL"]
"""


def place_digits(raw):
    """Where torchvision would have downloaded them."""
    raw.mkdir(parents=True)
    for packed in SAMPLE.glob("*.gz"):
        images = gzip.decompress(packed.read_bytes())
        (count,) = struct.unpack(">I", images[4:8])
        (raw / packed.stem).write_bytes(images)
        (raw / packed.stem.replace("images-idx3", "labels-idx1")).write_bytes(
            struct.pack(">II", 0x801, count) + bytes(count)
        )


@pytest.mark.docker
def test_every_cell_runs_and_asks_sagemaker_for_what_it_says(aws, registry, image, tmp_path, monkeypatch):
    checkout = small_checkout(tmp_path / "checkout")
    place_digits(checkout / "data/MNIST/raw")
    monkeypatch.setenv("DOCKER_CONFIG", with_plugins(tmp_path / "docker", "docker-compose")["DOCKER_CONFIG"])
    notebook = nbformat.read(NOTEBOOK, 4)
    (settings,) = (cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", []))
    assert re.search(r'IMAGE_NAME = "[^"]*sagemaker', settings.source)
    settings.source += f"\nROLE, IMAGE_NAME, EPOCHS, LOCAL_PORT = {ROLE!r}, 'byoc-notebook', 2, {free_port()}"
    notebook.cells.insert(0, nbformat.v4.new_code_cell(STS_PATCH))

    def swap_in_the_real_image(cell, **_):
        if "build" in cell.metadata.get("tags", []):
            docker("tag", image, docker("images", "--format={{.Repository}}:{{.Tag}}", "byoc-notebook"))

    aws.answers["DeleteTrial"] = [refusal("ValidationException")]
    NotebookClient(notebook, timeout=600, on_cell_executed=swap_in_the_real_image).execute(cwd=checkout)

    (fit,), (search,) = aws.requests["CreateTrainingJob"], aws.requests["CreateHyperParameterTuningJob"]
    name, trial = fit["TrainingJobName"], search["TrainingJobDefinition"]
    assert fit["ResourceConfig"].items() >= {"InstanceType": "ml.g4dn.xlarge", "InstanceCount": 2}.items()
    assert fit["ExperimentConfig"].items() >= aws.requests["CreateTrial"][0].items()
    assert fit["ExperimentConfig"]["ExperimentName"] == aws.requests["CreateExperiment"][0]["ExperimentName"]
    for request in (fit, trial):
        assert request["AlgorithmSpecification"]["TrainingImage"] == f"{registry}/byoc-notebook:{name}"
        assert request["AlgorithmSpecification"]["MetricDefinitions"] == metric_definitions()
        assert request["EnableManagedSpotTraining"] is True
        assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 1800, "MaxWaitTimeInSeconds": 3600}
        assert request["CheckpointConfig"]["S3Uri"].endswith("/")
    assert fit["CheckpointConfig"] != trial["CheckpointConfig"]
    config = search["HyperParameterTuningJobConfig"]
    assert config["HyperParameterTuningJobObjective"] == {"Type": "Minimize", "MetricName": "Train Loss"}
    assert config["ResourceLimits"] == {"MaxNumberOfTrainingJobs": 10, "MaxParallelTrainingJobs": 2}
    assert config["ParameterRanges"]["ContinuousParameterRanges"] == [
        {"Name": "learning-rate", "MinValue": "0.0001", "MaxValue": "0.01", "ScalingType": "Logarithmic"}
    ]
    assert config["ParameterRanges"]["CategoricalParameterRanges"] == [
        {"Name": "batch-size", "Values": ["16", "32", "64", "128"]}
    ]

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    shown = "".join(output.get("text", "") for output in outputs)
    assert re.search(r"epoch=2 step=\d+ train_loss=", shown)
    assert len(re.findall(r"code \[\S+, \S+, \S+\], error 0\.[01]", shown)) == 3
    assert not local_mode_containers(image)
    for model in ("local", "fit", "best"):
        assert (checkout / "runs" / name / model / "model.tar.gz").is_file()
    assert aws.keys("sagemaker-us-east-1-123456789012") == []
    assert aws.client("sagemaker").list_experiments()["ExperimentSummaries"] == []
    assert aws.requests["BatchDeleteImage"] == [
        {"repositoryName": "byoc-notebook", "imageIds": [{"imageTag": name}]}
    ]


@pytest.mark.docker
def test_under_sdk_v3_the_first_cell_says_what_to_install(sdk_v3):
    first = next(cell for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code")
    assert "pip install 'sagemaker>=2.257.7,<3'" in run(sdk_v3, "-c", first.source, status=1).stderr


def test_the_v3_notebook_trains_a_script_on_two_spot_hosts(aws, sdk_v3, tmp_path):
    """SDK v3 cannot share an environment with the notebook's kernel, so its cells run as one program."""
    aws.client("s3").create_bucket(Bucket="my-bucket")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/unused.txt").write_text("The script makes its own data.")
    shutil.copytree(SCRIPTS, tmp_path / "project", ignore=shutil.ignore_patterns("__pycache__"))
    program = STS_PATCH.replace("sagemaker.session", "sagemaker.core.helper.session_helper")
    for cell in nbformat.read(REPOSITORY / "examples/sdk_v3.ipynb", 4).cells:
        program += f"{cell.source}\n" if cell.cell_type == "code" else ""
        if "settings" in cell.metadata.get("tags", []):
            program += 'SOURCE_DIR, COMMAND = "project", "command_line.py fit --trainer.max_epochs 1"\n'
    run(sdk_v3, "-c", program, cwd=tmp_path, variables={"SAGEMAKER_VALIDATE_ROLE": "false"})
    (request,), (job,) = aws.requests["CreateTrainingJob"], aws.jobs.values()
    assert request["EnableManagedSpotTraining"] and request["CheckpointConfig"]["S3Uri"].endswith("/")
    assert "ContainerEntrypoint" not in request["AlgorithmSpecification"] and "on 2 host(s)" in job.log
    assert re.search(request["AlgorithmSpecification"]["MetricDefinitions"][0]["Regex"], job.log)
    (archive,) = tmp_path.glob("*-model.tar.gz")
    assert json.loads(in_archive(archive, "config.json"))["finished"]
