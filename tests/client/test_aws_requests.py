"""The layers of a request: flags, --aws-request and the SDK's defaults."""

import json

import pytest
import yaml

from lightning_byoc.client.aws import submit, submit_tuning
from lightning_byoc.sagemaker.failure import JobError
from support import PROBE, REPOSITORY
from support.aws import IMAGE, ROLE

TARGET = ["--image", IMAGE, "--role", ROLE]
DATA = ["--channel", "train=s3://b/k/"]
EXAMPLES = REPOSITORY / "examples/aws_requests"


@pytest.fixture
def dry_run(capsys, tmp_path):
    def run(*flags, asked=None, command=submit):
        if asked is not None:
            (tmp_path / "asked.json").write_text(json.dumps(asked), encoding="utf-8-sig")
            flags = (*flags, "--aws-request", tmp_path / "asked.json")
        assert command.main([*map(str, flags), "--dry-run"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def config(training_job, **session):
    modules = {"PythonSDK": {"Modules": {"Session": session}}} if session else {}
    return yaml.dump({"SchemaVersion": "1.0", "SageMaker": {"TrainingJob": training_job, **modules}})


def test_the_examples_are_merged_in_depth(dry_run):
    vpc = dry_run(*TARGET, *DATA, "--aws-request", EXAMPLES / "vpc-with-kms.json")
    assert vpc["OutputDataConfig"].keys() == {"KmsKeyId", "S3OutputPath"} and vpc["Tags"][0]["Key"] == "team"
    fsx = dry_run(*TARGET, "--channel", "test=s3://b/t/", "--aws-request", EXAMPLES / "fsx.json")
    assert [[*it["DataSource"]] for it in fsx["InputDataConfig"]] == [
        ["FileSystemDataSource"],
        ["S3DataSource"],
    ]
    pool = dry_run(*TARGET, *DATA, "--hosts", 2, "--aws-request", EXAMPLES / "warm-pool.json")
    assert pool["ResourceConfig"].items() >= {"KeepAlivePeriodInSeconds": 1800, "InstanceCount": 2}.items()


def test_flags_win_over_the_file_which_wins_over_the_users_and_the_admins_defaults(
    dry_run, tmp_path, monkeypatch
):
    admins = {
        "RoleArn": ROLE,
        "Environment": dict.fromkeys("ABCD", "admin"),
        "Tags": [{"Key": "team", "Value": "admin"}, {"Key": "site", "Value": "admin"}],
        "ResourceConfig": {"VolumeKmsKeyId": "disk-key"},
    }
    (tmp_path / "config.yaml").write_text(
        config(admins, DefaultS3Bucket="ours", DefaultS3ObjectKeyPrefix="ml")
    )
    (tmp_path / "user.yaml").write_text(config({"Environment": dict.fromkeys("BCD", "user")}))
    monkeypatch.setenv("SAGEMAKER_ADMIN_CONFIG_OVERRIDE", str(tmp_path))
    monkeypatch.setenv("SAGEMAKER_USER_CONFIG_OVERRIDE", str(tmp_path / "user.yaml"))
    asked = {
        "Environment": dict.fromkeys("CD", "file"),
        "Tags": [{"Key": "team", "Value": "file"}],
        "HyperParameters": {"batch_size": "8", "epochs": "9"},
        "ResourceConfig": {"InstanceType": "ml.m5.large", "InstanceCount": 3},
        "InputDataConfig": [{"ChannelName": "train", "InputMode": "FastFile"}],
        "ProfilerConfig": None,
    }
    request = dry_run(
        "--image", IMAGE, *DATA, "--env", "D=flag", "--hosts", 2, "--batch-size", 4, asked=asked
    )
    assert request["Environment"] == {"A": "admin", "B": "user", "C": "file", "D": "flag"}
    assert request["Tags"] == [{"Key": "team", "Value": "file"}, {"Key": "site", "Value": "admin"}]
    assert request["HyperParameters"] == {"epochs": "9", "batch-size": "4"}
    assert request["ResourceConfig"] == {
        "InstanceType": "ml.m5.large", "InstanceCount": 2, "VolumeSizeInGB": 30, "VolumeKmsKeyId": "disk-key"
    }  # fmt: skip
    (channel,) = request["InputDataConfig"]
    assert (
        channel["InputMode"] == "FastFile" and channel["DataSource"]["S3DataSource"]["S3Uri"] == "s3://b/k/"
    )
    assert request["RoleArn"] == ROLE and "ProfilerConfig" not in request
    assert request["OutputDataConfig"]["S3OutputPath"] == "s3://ours/ml/lightning-byoc/"
    # As in the SDK, an instance with its own disk does not get the default key.
    assert "VolumeKmsKeyId" not in dry_run("--image", IMAGE, *DATA)["ResourceConfig"]


def test_the_defaults_come_from_the_sdks_usual_folder_or_from_s3(aws, dry_run, tmp_path, monkeypatch):
    (tmp_path / "sagemaker").mkdir()
    (tmp_path / "sagemaker/config.yaml").write_text(config({"EnableNetworkIsolation": True}))
    monkeypatch.delenv("SAGEMAKER_USER_CONFIG_OVERRIDE")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    aws.client("s3").create_bucket(Bucket="admin")
    aws.client("s3").put_object(Bucket="admin", Key="sdk/config.yaml", Body=config({"RoleArn": ROLE}))
    monkeypatch.setenv("SAGEMAKER_ADMIN_CONFIG_OVERRIDE", "s3://admin/sdk")
    assert (
        dry_run("--image", IMAGE, *DATA).items() >= {"RoleArn": ROLE, "EnableNetworkIsolation": True}.items()
    )
    monkeypatch.setenv("SAGEMAKER_ADMIN_CONFIG_OVERRIDE", str(tmp_path / "missing.yaml"))
    with pytest.raises(JobError, match=r"defaults in .*missing\.yaml cannot be used"):
        dry_run(*TARGET, *DATA)


@pytest.mark.parametrize(
    ("asked", "words"),
    [
        ({"VpcConfig": {"Subnet": []}}, "no field 'VpcConfig.Subnet'. Did you mean 'Subnets'"),
        ({"vpcconfig": {}}, "Did you mean 'VpcConfig'"),
        ({"KeepAlivePeriodInSeconds": 60}, "Did you mean 'ResourceConfig.KeepAlivePeriodInSeconds'"),
        ({"VpcConfig": {"Subnets": ["subnet-1"]}}, "VpcConfig lacks the field 'SecurityGroupIds'"),
        ({"EnableNetworkIsolation": "true"}, "must be true or false"),
        ({"Tags": {"team": "a"}}, "Tags must be a list"),
        ({"ResourceConfig": {"VolumeKmsKeyId": "k"}}, "encrypts its own NVMe disk"),
        (
            {"ResourceConfig": {"KeepAlivePeriodInSeconds": 60}, "EnableManagedSpotTraining": True},
            "warm pool",
        ),
        ({"HyperParameters": {"epochs": "many"}}, "'epochs' cannot be 'many'"),
        ([], "must hold a JSON object"),
    ],
)
def test_a_mistake_in_the_file_is_named(dry_run, asked, words):
    with pytest.raises(JobError, match=words):
        dry_run(*TARGET, *DATA, asked=asked)


def test_a_volume_size_for_an_instance_with_its_own_disk_gets_a_warning(capsys):
    for kind, warns in (("ml.g5.xlarge", True), ("ml.p3.2xlarge", False)):
        submit.main([*TARGET, *DATA, "--volume-gb", "500", "--instance-type", kind, "--dry-run"])
        assert ("--volume-gb has no effect" in capsys.readouterr().err) == warns


def test_submit_tuning_sends_the_search_of_tune(aws, dry_run, monkeypatch, capsys):
    search = [
        "--range",
        "learning-rate=0.001:0.1:log",
        "--range",
        "samples=20:60",
        "--choice",
        "optimizer=sgd,adam",
    ]
    flags = [
        *TARGET,
        "--recipe",
        PROBE,
        *search,
        "--trials",
        6,
        "--tune-objective",
        "val/sample",
        "--tune-maximize",
    ]
    asked = {
        "Tags": [{"Key": "a", "Value": "b"}],
        "EnableNetworkIsolation": True,
        "HyperParameterTuningJobConfig": {"Strategy": "Random"},
    }
    request = dry_run(*flags, "--epochs", 2, asked=asked, command=submit_tuning)
    assert request["HyperParameterTuningJobConfig"] == {
        "Strategy": "Random",
        "ResourceLimits": {"MaxNumberOfTrainingJobs": 6, "MaxParallelTrainingJobs": 2},
        "HyperParameterTuningJobObjective": {"Type": "Maximize", "MetricName": "val/sample"},
        "ParameterRanges": {
            "ContinuousParameterRanges": [
                {
                    "Name": "learning-rate",
                    "MinValue": "0.001",
                    "MaxValue": "0.1",
                    "ScalingType": "Logarithmic",
                }
            ],
            "IntegerParameterRanges": [
                {"Name": "samples", "MinValue": "20", "MaxValue": "60", "ScalingType": "Linear"}
            ],
            "CategoricalParameterRanges": [{"Name": "optimizer", "Values": ["sgd", "adam"]}],
        },
    }
    trial = request["TrainingJobDefinition"]
    assert trial["StaticHyperParameters"] == {"epochs": "2", "recipe": "probe.py"}
    assert "val/sample" in [it["Name"] for it in trial["AlgorithmSpecification"]["MetricDefinitions"]]
    assert trial["EnableNetworkIsolation"] and request["Tags"] == asked["Tags"]

    aws.push_image()
    monkeypatch.setattr("lightning_byoc.client.aws.follow._POLL_SECONDS", 0)
    assert submit_tuning.main([*map(str, flags), "--job-name", "search"]) == 0
    assert "The search completed." in capsys.readouterr().out
    assert aws.keys("sagemaker-us-east-1-123456789012") == [
        "lightning-byoc/search/input/code/sourcedir.tar.gz"
    ]


@pytest.mark.parametrize("line", ["/opt/ml/input/data/sm_drivers/sm_train.sh", "exec python train.py"])
def test_a_shell_that_would_swallow_sigterm_is_named_with_the_form_that_does_not(capsys, tmp_path, line):
    start = {"ContainerEntrypoint": ["/bin/bash"], "ContainerArguments": ["-c", line]}
    (file := tmp_path / "asked.json").write_text(json.dumps({"AlgorithmSpecification": start}))
    assert submit.main([*TARGET, *DATA, "--aws-request", str(file), "--dry-run"]) == 0
    assert ("as a channel named 'code'" in capsys.readouterr().err) == ("exec" not in line)


def test_a_search_maximizes_a_well_known_score(dry_run):
    search = ["--recipe", PROBE, "--choice", "optimizer=sgd,adam", "--tune-objective", "val_acc"]
    config = dry_run(*TARGET, *search, command=submit_tuning)["HyperParameterTuningJobConfig"]
    assert config["HyperParameterTuningJobObjective"]["Type"] == "Maximize"
