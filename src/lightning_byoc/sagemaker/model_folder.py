"""Find an exported model, and read and write its `config.json`."""

import json
from pathlib import Path
from typing import Any

from lightning_byoc.contract.archives import unpack
from lightning_byoc.contract.failure import JobError

FORMAT_VERSION = 1
WEIGHTS = "model.safetensors"
_CONFIG, _ARCHIVE = "config.json", "model.tar.gz"


def open_model(path: Path, scratch: Path) -> Path:
    """The model's folder. `path` is that, or an archive, or holds one of them at any depth."""
    if path.is_dir() and not (path / _CONFIG).exists():
        found = [file.parent for file in path.rglob(WEIGHTS)] or list(path.rglob(_ARCHIVE))
        found = found or list(path.glob("*.tar.gz"))
        if len(found) > 1:
            names = sorted(str(model.relative_to(path)) for model in found)
            raise JobError(f"{path} holds several models, {names[:5]}. Point it at one.")
        path = found[0] if found else path
    if not path.is_file():
        return path
    unpack(path, scratch)
    return scratch


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config: dict[str, Any] = json.loads((folder / _CONFIG).read_bytes())
        version = int(config["format_version"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise JobError(
            f"{folder} holds no exported model: {_CONFIG} is missing or broken ({error})."
        ) from error
    if version > FORMAT_VERSION:
        raise JobError(
            f"this model has format {version}, but this release reads up to {FORMAT_VERSION}. Upgrade."
        )
    if missing := {"recipe", "model_class", "arguments", "precision", "extra_state"} - config.keys():
        raise JobError(f"{folder / _CONFIG} is broken: it lacks {', '.join(sorted(missing))}.")
    return config


def write_config(folder: Path, config: dict[str, Any]) -> None:
    partial = folder / f"{_CONFIG}.partial"
    partial.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    partial.replace(folder / _CONFIG)
