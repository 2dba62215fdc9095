"""A test that hangs fails by itself, with the stack of the process that it waited for."""

import shutil
import sys

import pytest

from support import REPOSITORY, run

HANGS = """
import subprocess, sys
def test_hangs():
    with subprocess.Popen([sys.executable, "-c", "import time\\ndef asleep(): time.sleep(999)\\nasleep()"]):
        pass
def test_the_next_one_still_runs():
    pass
"""


@pytest.mark.slow
def test_a_hang_is_a_failure_with_stacks(tmp_path):
    shutil.copy(REPOSITORY / "tests/conftest.py", tmp_path)
    (tmp_path / "support").symlink_to(REPOSITORY / "tests/support")
    (tmp_path / "test_hangs.py").write_text(HANGS)
    shown = run(sys.executable, "-m", "pytest", "--timeout=5", cwd=tmp_path, status=1).stdout
    assert "1 failed, 1 passed" in shown and "line 2 in asleep" in shown
