"""Load an export as another machine would, and compare it with the trained model. This is its own process."""

import importlib
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from lightning_byoc.compat.old_names import alias_old_names
from lightning_byoc.inference.check.examination import Examination, examine, tree_of
from lightning_byoc.inference.check.expected import read_expected
from lightning_byoc.inference.check.sandbox import Sandbox
from lightning_byoc.inference.check.side_effects import without_side_effects
from lightning_byoc.inference.load import ExportedModel
from lightning_byoc.inference.stored_content import Place, StoredContent
from lightning_byoc.runtime.check_request import Attempt, CheckRequest, Verdict
from lightning_byoc.runtime.workspace import Workspace
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.model_files import HANDLERS, copy_files
from lightning_byoc.sagemaker.model_folder import CONFIG, read_model_config, write_model_config


def load_cleanly(request: CheckRequest, attempt: Attempt, workspace: Workspace) -> Verdict:
    room = Path(tempfile.mkdtemp(prefix="check-", dir=workspace.check_folder))
    folder = _copy_of(request.folder, room / "model", attempt)
    sandbox = Sandbox(room, folder / "code", workspace, request)
    if attempt.files is None:
        sandbox.show_the_jobs_files(hides_records=bool(attempt.way))
    alias_old_names()
    sandbox.enter()
    try:
        with without_side_effects(), sandbox.watching():
            if attempt.starts_handlers:
                problem = _start_handlers(folder)
            else:
                problem = _compare(request, folder, workspace.check_folder, sandbox)
    except Exception as error:
        cause = str(error) if isinstance(error, JobError) else f"{type(error).__name__}: {error}"
        problem = f"does not load: {cause.removeprefix('the model cannot be loaded: ')}"
    if problem:
        problem = problem.replace(f"{folder}/code/", "").rstrip(".") + "." + sandbox.what_it_missed()
    return Verdict(problem, sandbox.opened)


def _copy_of(export: Path, folder: Path, attempt: Attempt) -> Path:
    """What the model writes as it runs must not reach the export. Its large files are only linked."""

    def copy(source: str, destination: str) -> None:
        is_large = Path(source).stat().st_size > 2**20 and Path(source).name != CONFIG
        (os.symlink if is_large else shutil.copyfile)(source, destination)

    shutil.copytree(export, folder, copy_function=copy)
    (folder / "code").mkdir(exist_ok=True)
    copy_files(attempt.files or {}, folder / "code")
    write_model_config(folder, attempt.applied_to(read_model_config(folder)))
    return folder


def _start_handlers(folder: Path) -> str | None:
    sys.path.insert(0, str(folder / "code"))
    if model_fn := getattr(importlib.import_module(Path(HANDLERS).stem), "model_fn", None):
        with suppress(Exception):  # it may want a context, or a file that the script has saved
            model_fn(str(folder))
    return None


def _compare(request: CheckRequest, folder: Path, check_folder: Path, sandbox: Sandbox) -> str | None:
    def examined() -> tuple[Examination, Examination]:
        exported = ExportedModel(folder, Place(request.device), has_weights=request.has_weights)
        model = exported.load()
        assert isinstance(exported.content, StoredContent)
        with sandbox.watching(False):
            trained, examples = read_expected(request, check_folder, exported.content.code)
        if not (examples or trained.weights):
            return Examination(tree_of(model)), trained
        model.to(request.device)
        return examine(model, exported.content.data_module(), examples, exported.config, trained), trained

    loaded, trained = examined()
    if not (problem := loaded.difference_from(trained)):
        return None
    # Outputs that differ between two loads, as those of an unseeded generator do, show nothing.
    is_repeatable = not examined()[0].difference_from(loaded)
    return problem if is_repeatable else loaded.difference_from(trained, outputs_count=False)
