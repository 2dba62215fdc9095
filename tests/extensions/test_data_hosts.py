"""Instance groups: who trains, and data hosts that change nothing but the speed."""

import json
import re
from collections import OrderedDict, namedtuple
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from lightning_byoc import describe_cluster
from lightning_byoc.extensions.data_hosts.codec import Codec
from lightning_byoc.launch.coordinator import Coordinator, HostStatus
from lightning_byoc.sagemaker.failure import JobError
from support import PROBE, RECIPES, SAMPLE, in_archive
from support.jobs import assert_same_result, fault, listing
from support.warm import byoc

pytestmark = pytest.mark.slow
DATA_GROUP = {"data-group": "data"}
STOCHASTIC = {"recipe": PROBE, "epochs": 3, "samples": 90, "batch-size": 4, "noise": 0.1, "dropout": 0.3}
EXTENSION_CASES = DATA_GROUP | {"recipe": PROBE.with_name("extension_cases.py"), "model-class": "Plain"}


def test_describe_prints_and_saves_what_the_api_returns(job, monkeypatch):
    done = job(DATA_GROUP | {"task": "describe"}, ["data", "gpu", "data", "gpu"]).succeed()
    facts = [
        json.loads((host.root / f"output/data/describe-{host.name}.json").read_text()) for host in done.hosts
    ]
    data, gpu = ["127.0.0.1", "127.0.0.3"], ["127.0.0.2", "127.0.0.4"]
    assert facts[3] == {
        "is_heterogeneous": True,
        "host": "127.0.0.4",
        "instance_type": "ml.gpu",
        "group": "gpu",
        "group_hosts": gpu,
        "hosts": sorted(data + gpu),
        "groups": {
            "data": {"instance_type": "ml.data", "hosts": data},
            "gpu": {"instance_type": "ml.gpu", "hosts": gpu},
        },
        "training_groups": ["gpu"],
        "training_hosts": gpu,
        "data_hosts": data,
        "rank": 1,
    }
    assert [it["rank"] for it in facts] == [None, 0, None, 1] and json.dumps(facts[3]) in done.hosts[3].log
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(done.hosts[3].root))
    assert asdict(describe_cluster()) == facts[3]
    monkeypatch.setenv("SAGEMAKER_BASE_DIR", str(job({}, 2).hosts[0].root))
    assert (describe_cluster().is_heterogeneous, describe_cluster().group) == (False, "homogeneousCluster")


def test_only_the_distributions_group_trains(job):
    chosen = {"sagemaker_distribution_instance_groups": '["gpu"]'}
    done = job(STOCHASTIC | chosen, ["data", "gpu", "gpu"]).succeed()
    assert_same_result(done, job(STOCHASTIC, 2).succeed())
    script = {"sagemaker_program": "echo_script.py", "sagemaker_submit_directory": RECIPES}
    done = job(script | chosen, ["data", "gpu", "gpu"]).succeed()
    seen = [
        json.loads(next(host.root.glob("output/data/*.json")).read_text())["variables"] for host in done.hosts
    ]
    assert [(it["SM_CURRENT_INSTANCE_GROUP"], it["RANK"], it["WORLD_SIZE"]) for it in seen] == [
        ("data", "0", "1"), ("gpu", "0", "2"), ("gpu", "1", "2")
    ]  # fmt: skip
    assert seen[2]["MASTER_ADDR"] == "127.0.0.2"


def test_training_hosts_with_unequal_gpus_are_refused():
    shapes = {"a": None, "b": (1, 1), "c": (1, 0)}
    statuses = {host: HostStatus(host, "job", ready=True, ranks=shape) for host, shape in shapes.items()}
    reason = str(Coordinator(tuple(shapes)).decide(statuses, all_responsive=True).failure)
    assert reason.startswith("c: has 1 process(es) and 0 GPU(s), but b has 1 process(es) and 1 GPU(s).")


def test_data_hosts_change_no_bit_even_across_interruptions(job):
    hyperparameters = STOCHASTIC | DATA_GROUP | {"checkpoint-every-steps": 2}
    first = job(hyperparameters, ["data", "gpu", "data", "gpu"], variables=fault("die", step=5)).interrupt()
    second = first.restarted(job, variables=fault("stop", step=15)).interrupt()
    third = second.restarted(job, hosts=["gpu", "gpu", "data"]).succeed()
    assert_same_result(third, job(STOCHASTIC, 2).succeed())
    assert "load their own batches" not in third.log


@pytest.mark.parametrize("step", [3, 7], ids=["within-an-epoch", "between-epochs"])
def test_a_hooks_change_to_the_dataset_counts_as_it_does_without_data_hosts(job, step):
    asked = {"recipe": RECIPES / "extension_cases.py", "model-class": "ChangesItsData", "epochs": 2}
    variables = {"CHANGE_AT": str(step)}
    fed = job(asked | DATA_GROUP, ["data", "gpu"], variables=variables).succeed()
    assert "dataset.noise has changed" in fed.log
    assert_same_result(fed, job(asked, variables=variables).succeed())


def test_the_augmented_autoencoder_is_rehearsed_with_groups(job, tmp_path):
    flags = ["--group", "data=1", "--group", "gpu=1:ml.g5.xlarge", "--data-group", "data", "--augment"]
    variables = {"OMP_NUM_THREADS": "1"}
    shown = byoc(
        "rehearse", *flags, "--max-steps", 9, "--output-dir", tmp_path / "out", variables=variables
    ).stdout
    assert re.search(r"\[algo-2\] epoch=1 .* data_wait=[01]", shown) and "[algo-1] Preparing batches" in shown
    local, plain = (
        job({"max-steps": 9, "augment": it}, 1, {"train": SAMPLE}).succeed() for it in (True, False)
    )
    weights = in_archive(tmp_path / "out/model.tar.gz", "model.safetensors")
    assert weights == (local.model_dir / "model.safetensors").read_bytes()
    assert local.metrics[0]["train_loss"] != plain.metrics[0]["train_loss"]


def test_data_hosts_listen_on_the_clusters_interface_only(job):
    started = job(STOCHASTIC | DATA_GROUP, ["gpu", "data"], variables=fault("wait")).start()
    started.wait_for("The probe is waiting.")
    family = psutil.Process(started.hosts[1].process.pid).children(recursive=True)
    listening = [
        it for process in family for it in process.net_connections() if it.status == psutil.CONN_LISTEN
    ]
    assert {it.laddr.ip for it in listening} == {"127.0.0.1"}


def with_data_fault(job, action, hyperparameters=None):
    made = job(EXTENSION_CASES | (hyperparameters or {}), ["data", "gpu"])
    made.start(made.hosts[1:]).variables["DATA_FAULT"] = action
    return made.start(made.hosts[:1])


@pytest.mark.parametrize(
    ("action", "words"),
    [
        ("raise", "ValueError: the probe was asked to fail"),
        ("sigkill", "DataLoader worker (pid"),
        ("hang", "in hang_in_user_code"),
    ],
)
def test_a_data_hosts_failure_is_named_on_both_sides(job, action, words):
    started = with_data_fault(job, action, {"stall-timeout": 4})
    assert started.wait() == [1, 1]
    for host in started.hosts:
        assert host.failure.startswith("127.0.0.1: ") and words in host.failure.partition("\n")[0]


@pytest.mark.parametrize(("action", "words"), [("raise", "ValueError"), ("hang", "the worker is stuck")])
def test_a_trainers_failure_is_named_on_both_sides(job, action, words):
    reason = job(
        STOCHASTIC | DATA_GROUP | {"stall-timeout": 3}, ["data", "gpu"], variables=fault(action, step=2)
    ).fail()
    assert reason.startswith(f"127.0.0.2 (rank 0): {words}")


def test_a_dataset_that_differs_on_the_data_hosts_is_noticed(job, tmp_path):
    started = with_data_fault(job, "differ")
    assert started.wait() == [1, 1] and "the data hosts' batch differs" in started.hosts[0].failure
    made = job(
        STOCHASTIC | DATA_GROUP, ["data", "gpu"], {"train": listing(tmp_path / "train", range(8), range(9))}
    )
    assert "channel 'train' is ShardedByS3Key, " in made.fail()
    for host in made.hosts:
        host.write_config("inputdataconfig", {})
    assert "this data host has 8 training samples, and the trainers have 9" in made.fail()


def test_a_long_wait_for_data_gets_a_remedy(job):
    hyperparameters = EXTENSION_CASES | {"data-group": None, "epochs": 1}
    log = job(hyperparameters, variables={"DATA_FAULT": "slow"}).succeed().log
    assert "Give the DataLoader more workers" in log and "data_wait=" in log


@pytest.mark.parametrize(
    ("hosts", "words"), [(1, "data-group names 'data', but"), (["data"], "leaves no host to train")]
)
def test_a_data_group_that_cannot_work_is_refused(job, hosts, words):
    assert words in job(DATA_GROUP, hosts).fail()


Pair = namedtuple("Pair", "left right")


@dataclass
class Box:
    content: object


def test_a_batch_crosses_the_wire_unchanged():
    tensors = [
        torch.rand(2, 3, 4, 5).permute(0, 3, 1, 2),
        torch.rand(4, 4)[::2, 1].bfloat16(),
        torch.tensor(True),
        torch.rand(1, 3)[:, -1],
        torch.empty(0, 3),
    ]
    rest = OrderedDict({1: Pair("é", None), "b": (Box(2.5), b"raw", Path("a/b"), np.float32(2), [7, {}])})
    codec = Codec()
    got, array, got_rest = codec.decode(codec.encode([tensors, np.arange(6).reshape(2, 3).T, rest]))
    torch.testing.assert_close(got, tensors, rtol=0, atol=0)
    assert got[0].stride() == tensors[0].stride() and repr(got_rest) == repr(rest)
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_wire_cannot_name_a_class_into_being():
    with pytest.raises(JobError, match="a data host sent a Box"):
        Codec().decode(Codec().encode(Box(1)))
    with pytest.raises(JobError, match="a batch holds a range"):
        Codec().encode([range(3)])
