"""Have each export loaded in a clean process: its structure as training starts, and all of it at the end."""

import os
import time
from collections.abc import Generator
from functools import partial
from pathlib import Path

from lightning_byoc.launch.worker_process import Returned, WorkerProcess
from lightning_byoc.runtime.check_request import Attempt, CheckRequest, Verdict
from lightning_byoc.runtime.workspace import Workspace
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.log_lines import say
from lightning_byoc.sagemaker.model_files import HANDLERS, copy_files
from lightning_byoc.sagemaker.model_folder import read_model_config, write_model_config
from lightning_byoc.sagemaker.private_files import is_within_secret

# A training that is shorter than this gets only the final check.
_EARLY_DELAY_SECONDS = 1
Steps = Generator[None, None, None]


class ExportCheck:
    """Its methods never block, because the supervisor has to keep talking to the other hosts."""

    def __init__(self, workspace: Workspace, seconds: float) -> None:
        self._workspace, self._seconds = workspace, seconds
        self._running: Steps | None = None
        self._is_final = False

    def poll_early(self) -> None:
        """Raise JobError if the model that is being trained could not be loaded."""
        if not self._running and (request := CheckRequest.take(self._workspace.check_folder, is_final=False)):
            self._running = self._check(request)
        self._advance()

    def has_passed(self) -> bool:
        """Once the workers have exited, and left the GPUs and the memory. It marks the model as finished."""
        if not self._is_final:
            self.cancel()
            request = CheckRequest.take(self._workspace.check_folder, is_final=True)
            self._running, self._is_final = self._check(request) if request else None, True
        self._advance()
        return not self._running

    def cancel(self) -> None:
        if self._running:
            self._running.close()
        self._running, self._is_final = None, False
        CheckRequest.take(self._workspace.check_folder, is_final=False)

    def _advance(self) -> None:
        if self._running and next(self._running, "done"):
            self._running = None

    def _check(self, request: CheckRequest) -> Steps:
        began = time.monotonic()
        while not request.is_final and time.monotonic() < began + _EARLY_DELAY_SECONDS:
            yield
        passed = (yield from self._first_that_passes(request)) if request.ways else Attempt({}, {})
        if request.is_final and request.ways and read_model_config(request.folder)["code"]["starts_handlers"]:
            started = yield from self._try(request, Attempt({}, None, starts_handlers=True))
            copy_files(started.opened, request.folder / "code")
            if started.problem:
                say(f"Warning: an endpoint may not start, because code/{HANDLERS} {started.problem}")
        if request.is_final:
            copy_files(passed.files or {}, request.folder / "code")
            config = passed.applied_to(read_model_config(request.folder))
            write_model_config(request.folder, config | {"finished": True})
            if request.ways:
                say("A clean process has loaded the export, and found it to be the trained model.")

    def _first_that_passes(self, request: CheckRequest) -> Generator[None, None, Attempt]:
        problems = []
        for way in request.ways:
            problems.append((yield from self._try(request, Attempt(way, {}))).problem)
            if not problems[-1]:
                return Attempt(way, {})
            # The job's files that it opens join the export. A library in C opens them unseen.
            with_all = yield from self._try(request, Attempt(way, None))
            problems.append(with_all.problem)
            for files in (
                () if with_all.problem else (with_all.opened, self._named(request) | with_all.opened)
            ):
                if files and not (yield from self._try(request, Attempt(way, files))).problem:
                    return Attempt(way, files)
        lost = ", ".join(read_model_config(request.folder)["lost"])
        raise JobError(
            f"in a clean process, the exported model {problems[1] or problems[0]} "
            + (f"No pickle can hold: {lost}. " if lost else "")
            + "Keep what it needs in its attributes, or set check-export=false. "
            + ("The weights are exported." if request.is_final else "This was found as training began.")
        )

    def _named(self, request: CheckRequest) -> dict[str, Path]:
        files = {name: self._workspace.job.source_dir / path for name, path in request.paths.items()}
        return {
            name: it
            for name, it in files.items()
            if it.is_file() and not is_within_secret(Path(name)) and ".." not in name
        }

    def _try(self, request: CheckRequest, attempt: Attempt) -> Generator[None, None, Verdict]:
        work = partial(_load_cleanly, request, attempt, self._workspace)
        process = WorkerProcess(work, dict(os.environ), self._workspace.job.cluster.current_host)
        deadline = time.monotonic() + self._seconds
        try:
            while not (result := process.result()):
                if time.monotonic() > deadline:
                    raise JobError(f"the exported model is still loading after {self._seconds:g} s.")
                yield
        finally:
            process.kill_and_wait()
        return result.value if isinstance(result, Returned) else Verdict(f"does not load: {result.cause}", {})


def _load_cleanly(request: CheckRequest, attempt: Attempt, workspace: Workspace) -> Verdict:
    from lightning_byoc.inference.check.clean_load import load_cleanly

    os.nice(1)  # training goes first
    return load_cleanly(request, attempt, workspace)
