"""What the clean process gets besides the export: some batches, and what the trained model made of them."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from lightning_byoc.checkpoints.staging import copy_to_cpu
from lightning_byoc.inference.check.examination import Examination
from lightning_byoc.inference.code_files import CodeFiles
from lightning_byoc.inference.objects.model_code import ModelCode
from lightning_byoc.inference.objects.model_secrets import Secrets
from lightning_byoc.inference.objects.object_reader import ObjectReader
from lightning_byoc.inference.objects.object_writer import ObjectWriter
from lightning_byoc.inference.spec import ModelSpec
from lightning_byoc.runtime.check_request import CheckRequest


def write_expected(
    request: CheckRequest, check_folder: Path, spec: ModelSpec, trained: Examination, examples: dict[str, Any]
) -> None:
    """A batch may be of one of the user's classes, so it is stored as a model is."""
    (writer := ObjectWriter({}, None, (), Secrets(), str)).add((asdict(trained), examples))
    code = CodeFiles(spec, writer.code)
    content = {
        "objects": [*map(copy_to_cpu, writer.finish())],
        "modules": {name: str(code.files[place]) for name, place in code.section()["modules"].items()},
        "matmul_precision": _matmul_precision(),
    }
    check_folder.mkdir(parents=True, exist_ok=True)
    torch.serialization.save(content, _file(request, check_folder))
    request.send(check_folder)


def read_expected(
    request: CheckRequest, check_folder: Path, code: ModelCode
) -> tuple[Examination, dict[str, Any]]:
    content = torch.load(_file(request, check_folder), weights_only=True)
    torch.set_float32_matmul_precision(content["matmul_precision"])
    code.add_modules(content["modules"])
    trained, examples = ObjectReader(content["objects"], code, {}, request.device, _as_it_was, {}).load_at(0)
    return Examination(**trained), examples


def _as_it_was(_name: str, original: str, _is_jobs: bool) -> str:
    return original


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for one backend alone
        return "high"


def _file(request: CheckRequest, check_folder: Path) -> Path:
    """A script's next fit may begin before this one's check does."""
    return check_folder / f"{request.folder.name}.pt"
