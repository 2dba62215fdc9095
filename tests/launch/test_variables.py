"""glibc's name look-ups read the environment, and can crash the process if it grows meanwhile."""

import pytest

from support import PROBE, REPOSITORY

pytestmark = pytest.mark.slow
# Look-ups take as long as with a slow name server, and each change of a variable is put in the log.
WATCHED = """
import os, socket, sys, time

running, supervisor = [], os.getpid()

def slowed(look_up):
    def slow(*arguments):
        running.append(look_up)
        time.sleep(1 if os.getpid() == supervisor else 0)
        running.remove(look_up)
        return look_up(*arguments)
    return slow

def watch(event, arguments):
    if event == "os.putenv" and os.getpid() == supervisor:
        print(arguments[0].decode(), "is set", "DURING a look-up" if running else "safely", flush=True)

for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
    setattr(socket, name, slowed(getattr(socket, name)))
sys.addaudithook(watch)
"""


def test_no_variable_is_set_while_a_hosts_name_is_looked_up(job, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/entry.py").write_text(WATCHED + (REPOSITORY / "train.py").read_text())
    (tmp_path / "code/requirements.txt").write_text("--no-index\npsutil")
    sdk = {"sagemaker_program": "entry.py", "sagemaker_submit_directory": tmp_path / "code"}
    made = job({"recipe": PROBE, "epochs": 1} | sdk, 2)
    # Until the first host comes, the second looks for it again and again.
    made.start(made.hosts[1:]).wait_for("PYTHONPATH is set")
    assert made.start(made.hosts[:1]).wait() == [0, 0]
    assert "DURING" not in made.log
    for name in ("TMPDIR", "PYTHONPATH", "MASTER_ADDR"):
        assert made.log.count(f"{name} is set safely") == 2
