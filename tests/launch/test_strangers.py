"""A connection that is not from a host of this job changes nothing."""

import json
import socket
from contextlib import suppress

import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st

from lightning_byoc.launch.admission import Admission
from lightning_byoc.sagemaker.cluster import Cluster
from support import PROBE, free_port, wait_until
from support.jobs import assert_same_result, fault

SHORT = {"recipe": PROBE, "epochs": 2}
JSON_VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=3)
GREETINGS = st.fixed_dictionaries(
    {"host": st.sampled_from(["127.0.0.1", "127.0.0.2"]) | JSON_VALUES, "job_id": JSON_VALUES},
    optional=dict.fromkeys(["ready", "failure", "outcome", "usage"], JSON_VALUES),
)


def greet(port, content):
    with socket.create_connection(("127.0.0.1", port)) as connection, suppress(OSError):
        connection.sendall(content + b"\n")


@given(st.binary() | GREETINGS.map(lambda it: json.dumps(it).encode()))
def test_no_greeting_but_the_right_one_takes_a_hosts_place(content):
    cluster = Cluster(("127.0.0.1", "127.0.0.2"), "127.0.0.1", port=free_port(), job_id="ours")
    admission, joined, addresses = Admission(cluster), {}, {host: [host] for host in cluster.hosts}
    greet(cluster.port, content)
    wait_until(lambda: admission.admit(joined, addresses) or admission.refusals, 5)
    assert not joined
    greet(cluster.port, b'{"host": "127.0.0.2", "job_id": "ours"}')
    wait_until(lambda: admission.admit(joined, addresses) or joined, 5)
    admission.close()


def test_the_right_greeting_from_another_address_is_turned_away():
    cluster = Cluster(("127.0.0.1", "algo-2"), "127.0.0.1", port=free_port(), job_id="ours")
    admission, joined = Admission(cluster), {}
    greet(cluster.port, b'{"host": "algo-2", "job_id": "ours"}')
    wait_until(lambda: admission.admit(joined, {"algo-2": ["192.0.2.1"]}) or admission.refusals, 5)
    assert not joined and "that name resolves to" in admission.refusals[0]
    admission.close()


@pytest.mark.slow
def test_a_host_of_another_job_and_junk_on_the_stores_port_change_nothing(job):
    ours = job(SHORT, 2, variables={"TRAINING_JOB_NAME": "ours"} | fault("wait", step=3))
    port = ours.variables["MASTER_PORT"]
    theirs = job(
        SHORT | {"join-timeout": 3}, 2, variables={"TRAINING_JOB_NAME": "theirs", "MASTER_PORT": port}
    )
    ours.start(ours.hosts[:1])
    assert theirs.start(theirs.hosts[1:]).wait() == [1] and "did not join" in theirs.hosts[1].failure
    assert "turned away, because it calls itself '127.0.0.2', but its job has another name" in ours.log
    ours.start(ours.hosts[1:]).wait_for("The probe is waiting")
    for junk in (b"GET / HTTP/1.1\r\n", bytes(range(256)), b'{"host": "127.0.0.2"}'):
        greet(int(port), junk)
    (ours.hosts[0].root / "go").touch()
    assert ours.wait() == [0, 0]
    assert_same_result(ours, job(SHORT, 2).succeed())


@pytest.mark.slow
def test_a_data_host_gives_a_stranger_nothing(job):
    made = job(
        SHORT | {"data-group": "data", "data-workers": 1}, ["data", "gpu"], variables=fault("wait", step=3)
    )
    made.start().wait_for("The probe is waiting")
    processes = [it for worker in made.hosts[0].workers() for it in worker.children()]
    (address,) = {it.laddr for one in processes for it in one.net_connections() if it.status == "LISTEN"}
    request = json.dumps({"made_in_epoch": 0, "size": 50, "epoch": 0, "indices": [0], "seed": 0}).encode()
    with zmq.Context() as context, context.socket(zmq.DEALER) as stranger:
        stranger.linger = 0
        stranger.connect(f"tcp://{address.ip}:{address.port}")
        for frames in ([b"0", request], [b"guess", b"0", request], [b"guess", b"0", b"{"]):
            stranger.send_multipart(frames)
        made.wait_for("a request for data was turned away")
        (made.hosts[1].root / "go").touch()
        assert made.wait() == [0, 0] and not stranger.poll(0)
