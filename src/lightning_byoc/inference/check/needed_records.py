"""Which records a model cannot predict without, as a search for nearest neighbours cannot."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule

from lightning_byoc.inference.capture import Capture
from lightning_byoc.inference.check.examination import Examination, examine
from lightning_byoc.inference.load import ExportedModel
from lightning_byoc.inference.prediction.find_inputs import call_of_forward
from lightning_byoc.inference.prediction.scorer import Scorer
from lightning_byoc.inference.stored_content import Place


class Twins:
    """Copies of the model, loaded from its export within the job, where the records are still at hand."""

    def __init__(self, folder: Path, device: torch.device, examples: dict[str, Any]) -> None:
        self._folder, self._device, self._examples = folder, device, examples

    def examine(self, captured: Capture, numbers: Collection[int]) -> Examination | None:
        """With the records of those numbers. None if it does not load."""
        with suppress(Exception):
            return examine(*self._load(captured, numbers), self._examples, captured.config)
        return None

    def call_of_forward(self, captured: Capture) -> dict[str, Any]:
        """It runs a part of a training step, which may change a model."""
        with suppress(Exception):
            scorer = Scorer(*self._load(captured, captured.left_out), captured.config)
            return call_of_forward(scorer, self._examples["train"])
        return {}

    def _load(self, captured: Capture, numbers: Collection[int]) -> tuple[LightningModule, Any]:
        records = captured.handles | {number: captured.left_out[number][1] for number in numbers}
        exported = ExportedModel(self._folder, Place(self._device, is_in_its_job=True, records=records))
        # Its code finds its files as it did in training.
        modules = exported.config["code"]["modules"]
        modules |= {name: str(captured.files[it]) for name, it in modules.items()}
        return exported.load().to(self._device), exported.content.data_module()

    def needed_records(self, captured: Capture) -> set[str]:
        """Their names. Each is taken away in turn, and stays away if the model then does the same."""
        present = set(captured.left_out)
        if not present or not (whole := self.examine(captured, present)):
            return set()
        if _is_like(self.examine(captured, ()), whole, is_repeatable=True):
            return set()
        is_repeatable = _is_like(self.examine(captured, present), whole, is_repeatable=True)
        for name in sorted({name for name, _ in captured.left_out.values()}):
            rest = {number for number in present if captured.left_out[number][0] != name}
            if _is_like(self.examine(captured, rest), whole, is_repeatable):
                present = rest
        return {captured.left_out[number][0] for number in present}


def _is_like(found: Examination | None, whole: Examination, is_repeatable: bool) -> bool:
    if not found or (found.step, found.inputs) != (whole.step, whole.inputs):
        return False
    return not found.difference_from(whole, outputs_count=is_repeatable)
