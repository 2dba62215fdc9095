"""What is exported, for a recipe and for a script alike."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lightning import LightningDataModule, LightningModule, Trainer

from lightning_byoc.compat.trainer import datamodule_of
from lightning_byoc.inference.signatures import parameters_of
from lightning_byoc.sagemaker.job import Job


@dataclass(frozen=True)
class ModelSpec:
    job: Job
    model: LightningModule
    data: LightningDataModule | None
    # The seed of the data's order and of its splits.
    seed: int
    precision: str
    epoch: int
    global_step: int
    # The recipe or the script, and the names by which a recipe has its classes.
    name: str = ""
    class_names: Mapping[str, str] = field(default_factory=dict)
    # A recipe's files, by their names in `code/`. Others join them as the model needs them.
    files: Mapping[str, Path] = field(default_factory=dict)
    import_path: tuple[str, ...] = ()

    @classmethod
    def of(cls, trainer: Trainer, job: Job, seed: int) -> "ModelSpec":
        model, data = trainer.lightning_module, datamodule_of(trainer)
        # A script may choose double precision through torch, and not through its Trainer.
        types = {torch.get_default_dtype(), *(it.dtype for it in model.parameters())}
        precision = "64-true" if types == {torch.float64} else trainer.precision
        progress = precision, trainer.current_epoch, trainer.global_step
        return cls(job, model, data, seed % 2**32, *progress, import_path=tuple(sys.path))

    @property
    def is_script(self) -> bool:
        return bool(self.job.command)

    @property
    def builds_itself(self) -> bool:
        """From the files of its `export` hook, or because its own code has split it over a device mesh."""
        reads_its_folder = not self.is_script and "model-dir" in parameters_of(type(self.model))
        return reads_its_folder or self.model.device_mesh is not None

    @property
    def classes(self) -> dict[str, Any]:
        data_class = LightningDataModule if self.data is None else type(self.data)
        return {"model_class": type(self.model), "data_class": data_class}


def portable(job: Job, text: str) -> str:
    """A path on this host becomes one in the working folder, where a later job has its channels too."""
    if not text.startswith("/") or "\0" in text:
        return text
    folders = {channel.folder: name for name, channel in job.channels.items()} | {job.source_dir: "."}
    folders |= {job.output_data_dir: "output", job.model_dir: "model"}
    for folder in sorted(folders, key=lambda it: -len(it.parts)):
        if Path(text).is_relative_to(folder):
            return str(folders[folder] / Path(text).relative_to(folder)) + "/" * text.endswith("/")
    return text
