"""A process that outlives a rehearsal, even one that is killed, to end its hosts and remove their disks."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


@contextmanager
def swept_folder() -> Iterator[tuple[Path, Callable[[list[int]], object]]]:
    """A temporary folder, and a function that names the sessions which must not outlive this process."""
    folder = tempfile.mkdtemp(prefix="byoc-")
    command = [sys.executable, __file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, text=True, start_new_session=True) as janitor:
        yield Path(folder), lambda sessions: print(*sessions, file=janitor.stdin, flush=True)


def kill_sessions(sessions: Collection[int]) -> None:
    """Each host leads a session, which holds whatever it has started."""
    killed = []
    for process in psutil.process_iter() if sessions else ():
        with suppress(psutil.Error, OSError):
            if os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE:
                process.kill()
                killed.append(process)
    if killed:  # one of them may just have started another
        kill_sessions(sessions)


if __name__ == "__main__":
    # The input ends when the rehearsal does, however that happens.
    latest = ["", *sys.stdin][-1]
    kill_sessions([int(word) for word in latest.split()])
    shutil.rmtree(sys.argv[1], ignore_errors=True)
