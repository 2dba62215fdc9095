"""EFA is asked for only where it can work, and ranks on one machine get cores of their own."""

import sys

import pytest

from lightning_byoc.launch.environment import fabric_variables, own_cores
from lightning_byoc.runtime.device import usable_gpus
from lightning_byoc.sagemaker.cluster import Cluster
from support import run


@pytest.mark.parametrize("missing", [None, "device", "libfabric", "plugin"])
def test_efa_needs_its_device_and_both_libraries(tmp_path, missing):
    parts = {
        "device": "sys/class/infiniband/rdmap0/device/driver",
        "libfabric": "opt/amazon/efa/lib/libfabric.so.1",
        "plugin": "opt/amazon/ofi-nccl/lib/x86_64-linux-gnu/libnccl-net.so",
    }
    (tmp_path / "efa").mkdir()
    for path in (tmp_path / place for name, place in parts.items() if name != missing):
        path.parent.mkdir(parents=True)
        path.symlink_to(tmp_path / "efa")
    assert fabric_variables(tmp_path).get("FI_PROVIDER") == (None if missing else "efa")


def test_ranks_that_share_a_machine_divide_its_cores(monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(2, 10)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    second = Cluster(("a", "b"), "b")
    assert [own_cores(second, 2, rank, "127.0.0.1") for rank in (2, 3)] == [[6, 7], [8, 9]]
    assert own_cores(second, 2, 2, "10.0.0.2") == [2, 3, 4, 5]
    assert own_cores(second, 9, 0, "10.0.0.2") == []
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert own_cores(second, 2, 2, "10.0.0.2") == []


@pytest.mark.parametrize(
    ("visible", "gpus", "needed", "own"),
    [("", 4, 1, "2,3"), ("5,7", 2, 1, "7"), ("", 1, 1, ""), ("", 2, 2, "")],
)
def test_a_rehearsed_host_sees_only_its_own_gpus(monkeypatch, visible, gpus, needed, own):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert ",".join(usable_gpus(Cluster(("a", "b"), "b", rehearsal=True), needed)) == own
    assert len(usable_gpus(Cluster(("a", "b"), "b"), needed)) == gpus


def test_the_workers_are_forked_from_a_process_that_has_lightning_and_no_thread():
    program = (
        "import sys, threading, lightning_byoc.launch.preloaded;"
        "print('lightning_byoc.training.attach' in sys.modules, threading.active_count())"
    )
    assert run(sys.executable, "-c", program).stdout == "True 1\n"
