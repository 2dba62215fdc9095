"""`byoc submit`, against moto."""

import json

import pytest

from lightning_byoc import metric_definitions
from lightning_byoc.client import follow, submit
from lightning_byoc.contract.failure import JobError
from support import PROBE, SAMPLE, byoc
from support.aws import ROLE
from support.jobs import listing

IMAGE = "123456789012.dkr.ecr.us-east-1.amazonaws.com/byoc:latest"
TARGET = ["--image", IMAGE, "--role", ROLE]


@pytest.fixture
def send(aws, monkeypatch):
    monkeypatch.setattr(follow, "_POLL_SECONDS", 0)
    ecr = aws.client("ecr")
    ecr.create_repository(repositoryName="byoc")
    manifest = {"mediaType": "application/vnd.docker.distribution.manifest.v2+json", "layers": []}
    ecr.put_image(repositoryName="byoc", imageTag="latest", imageManifest=json.dumps(manifest))
    return lambda *arguments: submit.main([*TARGET, *map(str, arguments)])


def test_a_dry_run_prints_the_request_and_calls_nothing(aws):
    flags = ["--hosts", 2, "--channel", "train=s3://b/k", "--shard", "train", "--spot", "--epochs", 3]
    no_keys = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None, "AWS_DEFAULT_REGION": None}
    request = json.loads(byoc("submit", *TARGET, *flags, "--dry-run", variables=no_keys).stdout)
    assert aws.requests == {} and aws.client("s3").list_buckets()["Buckets"] == []
    assert request["HyperParameters"] == {"epochs": "3"}
    assert request["AlgorithmSpecification"]["MetricDefinitions"] == metric_definitions()
    assert request["CheckpointConfig"]["S3Uri"].endswith(f"/{request['TrainingJobName']}/checkpoints/")
    assert (
        request["EnableManagedSpotTraining"] and request["StoppingCondition"]["MaxWaitTimeInSeconds"] > 86400
    )
    assert request["InputDataConfig"][0]["DataSource"]["S3DataSource"] == {
        "S3DataType": "S3Prefix",
        "S3Uri": "s3://b/k",
        "S3DataDistributionType": "ShardedByS3Key",
    }


def test_groups_become_instance_groups_and_are_checked(capsys):
    flags = [
        *TARGET,
        "--channel",
        "train=s3://b/k/",
        "--group",
        "cpu=2:ml.c5.4xlarge",
        "--group",
        "gpu=1",
        "--dry-run",
    ]
    assert submit.main([*flags, "--data-group", "cpu"]) == 0
    assert json.loads(capsys.readouterr().out)["ResourceConfig"] == {
        "InstanceGroups": [
            {"InstanceGroupName": "cpu", "InstanceType": "ml.c5.4xlarge", "InstanceCount": 2},
            {"InstanceGroupName": "gpu", "InstanceType": "ml.g4dn.xlarge", "InstanceCount": 1},
        ],
        "VolumeSizeInGB": 30,
    }
    with pytest.raises(JobError, match=r"data-group names 'data', but .* \['cpu', 'gpu'\]"):
        submit.main([*flags, "--data-group", "data"])


def test_it_uploads_the_data_and_the_recipe_and_shows_the_whole_log(aws, send, tmp_path, capsys):
    listing(tmp_path / "train", range(10), range(10, 30))
    flags = ["--hosts", 2, "--recipe", PROBE, "--channel", f"train={tmp_path / 'train'}", "--shard", "train"]
    assert send(*flags, "--epochs", 7, "--job-name", "mine") == 0
    job, shown = aws.jobs["mine"], capsys.readouterr().out
    assert len(job.seen("train")) == 7 * 30
    assert [line for line in shown.splitlines() if line.startswith("[algo-1] ")] == [
        f"[algo-1] {line}" for line in job.hosts[0].log.splitlines()
    ]
    with pytest.raises(JobError, match="holds an earlier job's files"):
        send(*flags, "--job-name", "mine")


def test_it_exits_with_the_jobs_failure_reason(send, capsys):
    assert send("--recipe", PROBE, "--learning-rate", 1e9) == 1
    assert "The job failed: 127.0.0.1 (rank 0): the training loss is" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--learning-rte", 1], "Did you mean 'learning-rate'"),
        (["--image", IMAGE.replace("latest", "v2")], "does not exist"),
        (["--image", IMAGE.replace("byoc", "other")], "does not exist"),
        (["--image", "byoc"], "is not in ECR"),
        (["--region", "eu-west-1"], "the image is in us-east-1"),
        (["--hosts", 4, "--shard", "train"], r"has 3 file\(s\) for 4 hosts"),
        (["--instance-type", "ml.g5.xlarg"], r"nearest that this boto3 knows are ml\.g5\.xlarge"),
        (["--job-name", "my_job"], "may hold only letters"),
        (["--monitor", "x" * 2501], "monitor has a length of 2501, and SageMaker allows 2500"),
        (["--role", "admin"], "--role takes an ARN"),
    ],
)
def test_mistakes_are_found_before_anything_is_sent(aws, send, flags, words):
    with pytest.raises(JobError, match=words):
        send("--channel", f"train={SAMPLE}", *flags)
    assert "CreateTrainingJob" not in aws.requests and aws.client("s3").list_buckets()["Buckets"] == []


def test_s3_channels_are_counted_over_every_page_without_folder_markers(aws, send, monkeypatch, capsys):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    s3 = aws.client("s3")
    s3.create_bucket(Bucket="data")
    for key in ("train/", "train/1", "train/2", "train/3", "train/4", "train-old/1"):
        s3.put_object(Bucket="data", Key=key)
    with pytest.raises(JobError, match=r"has 5 file\(s\) for 6 hosts"):
        send("--channel", "train=s3://data/train", "--shard", "train", "--hosts", 6)
    assert "also matches train-old/1" in capsys.readouterr().err
    with pytest.raises(JobError, match="channel 'train' is empty"):
        send("--channel", "train=s3://data/nothing/")
