"""Find an exported model, and read and write its `config.json`."""

import atexit
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from lightning_byoc.sagemaker.archives import unpack
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.sync import until_complete

FORMAT_VERSION = 4
WEIGHTS, STATE, INSTRUCTIONS = "model.safetensors", "state.pt", "LOADING.md"
# The container's files wait in this subfolder, and stay there if the user's code has taken their names.
BESIDE_OWN = "lightning-byoc"
CONFIG, _ARCHIVE = "config.json", "model.tar.gz"


def scratch_folder() -> Path:
    """A model may read its files lazily, so they stay until the process ends."""
    scratch = Path(tempfile.mkdtemp(prefix="byoc-model-"))
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return scratch


def open_model(path: Path, scratch: Path) -> Path:
    """The model's folder. `path` is that, or an archive, or holds one of them at any depth."""
    if path.is_dir() and not any((path / it).exists() for it in (CONFIG, f"{BESIDE_OWN}/{CONFIG}", "code")):
        found = [file.parent for file in path.rglob(WEIGHTS)] or list(path.rglob(_ARCHIVE))
        found = found or list(path.glob("*.tar.gz"))
        if len(found) > 1:
            names = sorted(str(model.relative_to(path)) for model in found)
            raise JobError(f"{path} holds several models, {names[:5]}. Point it at one.")
        path = found[0] if found else path
    if path.is_file():
        unpack(path, scratch)
        path = scratch
    return path / BESIDE_OWN if (path / BESIDE_OWN / CONFIG).exists() else path


def read_model_config(folder: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        version = int(config["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise JobError(
            f"{folder} holds no exported model: {CONFIG} is missing or broken ({error})."
        ) from error
    if version > FORMAT_VERSION:
        raise JobError(
            f"this model has format {version}, but this release reads up to {FORMAT_VERSION}. Upgrade."
        )
    if missing := {"recipe", "model_class", "arguments", "precision", "extra_state"} - config.keys():
        raise JobError(f"{folder / CONFIG} is broken: it lacks {', '.join(sorted(missing))}.")
    return config


def write_model_config(folder: Path, config: dict[str, Any]) -> None:
    with until_complete(folder / CONFIG, ".partial") as unfinished:
        unfinished.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def holds_export(folder: Path) -> bool:
    return (folder / CONFIG).is_file() and b'"format_version"' in (folder / CONFIG).read_bytes()[:100]


def holds_foreign_model(folder: Path) -> bool:
    """An earlier attempt on the same disk may have exported already."""
    return not holds_export(folder) and any((folder / name).exists() for name in (WEIGHTS, STATE, CONFIG))
