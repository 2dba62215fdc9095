"""train.py is the code that runs, wherever it comes from, and a fork can delete what it does not need."""

import json
import shutil
import sys

import pytest

from support import PROBE, REPOSITORY, free_port, run
from support.jobs import assert_close

pytestmark = pytest.mark.slow
TRAIN_PY = (REPOSITORY / "train.py").read_text()
SHORT = {"recipe": PROBE, "epochs": 1}


def edited(old, new):
    assert TRAIN_PY.count(old) == 1
    return TRAIN_PY.replace(old, new)


@pytest.fixture
def with_entry_point(job, tmp_path):
    def make(code, hosts=2, hyperparameters=SHORT):
        (tmp_path / "code").mkdir()
        (tmp_path / "code/entry.py").write_text(code)
        sdk = {"sagemaker_program": '"entry.py"', "sagemaker_submit_directory": tmp_path / "code"}
        return job(hyperparameters | sdk, hosts)

    return make


def test_the_package_runs_the_same_file():
    assert (REPOSITORY / "src/lightning_byoc/train.py").samefile(REPOSITORY / "train.py")


def test_an_edit_to_the_trainer_takes_effect_in_an_entry_point(job, with_entry_point):
    code = edited(
        "        devices=ranks.per_host,\n", "        devices=ranks.per_host, limit_train_batches=2,\n"
    )
    done = with_entry_point(code).succeed()
    assert done.config["step"] == 2
    assert_close(done, job(SHORT | {"trainer.limit-train-batches": 2}, 2).succeed())


def test_master_addr_and_port_drive_the_rendezvous(with_entry_point):
    port = free_port()
    code = edited("= cluster.master_address", '= "127.0.0.77"').replace("= str(cluster.port)", f'= "{port}"')
    shows = "    print('store at', (it := ranks.store.underlying_store).host, it.port, flush=True)\n"
    done = with_entry_point(
        code.replace("    if worker.on_gpus:\n", shows + "    if worker.on_gpus:\n")
    ).succeed()
    assert done.log.count(f"store at 127.0.0.77 {port}") == 2


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("import signal\n", "import signal as\n", "SyntaxError"),
        ('"NCCL_DEBUG": "WARN"', '"NCCL_DEBUG": WARN', "NameError: name 'WARN' is not defined"),
        ("devices=ranks.per_host", "devices=3", "devices=3, but the job runs on 2 host(s) x 1 process(es)"),
    ],
)
def test_a_mistaken_edit_is_the_failure_reason(with_entry_point, old, new, words):
    assert words in with_entry_point(edited(old, new)).fail()


def test_an_entry_point_that_starts_its_own_job_again_is_refused(with_entry_point):
    code = "from lightning_byoc.cli import main\nmain(['train'])\n"
    assert "'entry.py' starts its own job again" in with_entry_point(code, 1, {}).fail()


def fork_without(tmp_path, *folders):
    shutil.copytree(REPOSITORY / "src", tmp_path / "fork/src", symlinks=True)
    shutil.copy(REPOSITORY / "train.py", tmp_path / "fork")
    for folder in folders:
        shutil.rmtree(tmp_path / "fork/src/lightning_byoc" / folder)
    return {"PYTHONPATH": f"{tmp_path / 'fork/src'}:{REPOSITORY / 'tests/support/offline'}"}


def test_a_fork_without_the_optional_packages_trains_and_names_what_is_gone(job, tmp_path):
    fork = fork_without(tmp_path, "extensions", "serving", "client")
    assert_close(
        job(SHORT, 2, variables=fork, cold=True).succeed(), job(SHORT | {"batch-size": 16}).succeed()
    )
    for asked, hosts, words in [
        ({"strategy": "fsdp"}, 1, "This installation has ddp. Every strategy but ddp needs its folder"),
        ({"data-group": "data"}, ["data", "gpu"], "data-group needs its folder in lightning_byoc/extensions"),
    ]:
        assert words in job(SHORT | asked, hosts, variables=fork, cold=True).fail()
    for command, package in [("serve", "serving"), ("rehearse", "client")]:
        refused = run(sys.executable, "-m", "lightning_byoc", command, variables=fork, status=1)
        assert refused.stderr.startswith(f"byoc {command} needs lightning_byoc.{package}, which was removed")


EXTENSIONS = ["fsdp", "pipeline", "tensor_parallel", "data_hosts"]


@pytest.mark.parametrize("deleted", EXTENSIONS)
def test_each_extension_can_be_deleted_alone(tmp_path, deleted):
    program = (
        "import json; from lightning_byoc.extensions import find_extensions;"
        "print(json.dumps([type(found).__module__.split('.')[-1] for found in find_extensions()]))"
    )
    fork = fork_without(tmp_path, f"extensions/{deleted}")
    # Git leaves this behind when it deletes a folder.
    (tmp_path / "fork/src/lightning_byoc/extensions" / deleted / "__pycache__").mkdir(parents=True)
    left = run(sys.executable, "-c", program, variables=fork).stdout
    assert set(json.loads(left)) == set(EXTENSIONS) - {deleted}


@pytest.mark.parametrize("broken", ["extensions/__init__.py", "extensions/fsdp/__init__.py"])
def test_an_extension_that_cannot_be_imported_is_not_taken_for_a_deleted_one(job, tmp_path, broken):
    fork = fork_without(tmp_path)
    with (tmp_path / "fork/src/lightning_byoc" / broken).open("a") as file:
        file.write("import a_missing_library\n")
    reason = job(SHORT | {"strategy": "fsdp"}, variables=fork, cold=True).fail()
    assert "No module named 'a_missing_library'" in reason and broken in reason
