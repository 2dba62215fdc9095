"""Give each fit of a script its own checkpoints, though a study draws other trials after a restart."""

import re
import weakref
import zlib
from itertools import count
from typing import Any

import torch

from lightning_byoc.checkpoints.fit_identity import describe_fit, differences
from lightning_byoc.checkpoints.latest import fit_subfolder, saved_fits
from lightning_byoc.checkpoints.object_state import weights_sample
from lightning_byoc.compat.trainer import datamodule_of
from lightning_byoc.inference.construction import CONSTRUCTORS
from lightning_byoc.runtime.lessons import Lesson
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.changes import never_matters
from lightning_byoc.sagemaker.input_digests import JOB
from lightning_byoc.sagemaker.values import canonical
from lightning_byoc.training.run import Run


class FitFolders:
    def __init__(self) -> None:
        # By subfolder, what each earlier fit was. Format 5 and those before it do not say.
        self._saved: dict[str, StateDict | None] | None = None
        self._used: list[str] = []
        self._folder_of_model: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._has_strayed = False

    def choose(self, run: Run) -> None:
        """Every rank must call this."""
        ranks, worker = run.ranks, run.worker
        if self._saved is None:
            self._saved = saved_fits(worker.job, worker.settings.resume_from, ranks)
        fit = self._describe(run) if ranks.rank == 0 else {}
        folder, fit = ranks.broadcast((self._match(fit, run) if ranks.rank == 0 else "", fit), 0)
        self._used.append(folder)
        self._folder_of_model[run.trainer.lightning_module] = folder
        run.checkpoints.subfolder, run.state.fit = folder, fit

    def _describe(self, run: Run) -> StateDict:
        trainer, worker, fingerprint = run.trainer, run.worker, run.state.fingerprint
        model = trainer.lightning_module
        owners = {"model": model, "data": datamodule_of(trainer)}
        arguments = {name: CONSTRUCTORS.arguments_of(it) for name, it in owners.items()}
        # A script that seeds itself from the clock goes on with the seed that it had.
        seed = None if self._used else torch.initial_seed()
        settings = describe_fit(trainer, arguments, model in self._folder_of_model, seed)
        settings["the fit before it"] = _checksum(self._folder_of_model.get(model))
        given = {key: it for key, it in worker.job.hyperparameters.items() if _changes_settings(key)}
        inputs = {name: it for name, it in worker.inputs.items() if name != JOB}
        return {
            "settings": settings,
            "weights": weights_sample(trainer),
            "run": _checksum(sorted(fingerprint.values.items())),
            "job": _checksum(
                [sorted(it.items()) for it in (given, inputs, fingerprint.code)], run.ranks.world
            ),
        }

    def _match(self, fit: StateDict, run: Run) -> str:
        assert self._saved is not None
        by_number = fit_subfolder(len(self._used) + 1)
        unused = {name: it for name, it in self._saved.items() if name not in self._used}
        if by_number in unused:
            then = unused[by_number]
            # Another run is refused later, by name. A changed job explains why its only fit is another.
            if not then or then["run"] != fit["run"] or (then["job"] != fit["job"] and len(self._saved) == 1):
                return by_number
        found = {name: self._differences(it, fit) for name, it in unused.items() if it}
        if not run.ranks.has_learnt(Lesson.DRAWS_SETTINGS):
            for name in sorted(found, key=lambda it: (it != by_number, len(it), it)):
                if not found[name]:
                    return name
        new = next(it for it in map(fit_subfolder, count(1)) if it not in (*self._saved, *self._used))
        if found.get(by_number):
            run.ranks.print(
                f"This fit has no checkpoints, and starts from its first step in {new}. It differs from the "
                f"earlier fit {len(self._used) + 1} in {', '.join(found[by_number][:3])}."
            )
        self._has_strayed |= bool(unused)
        return new

    def _differences(self, then: StateDict, now: StateDict) -> list[str]:
        names = differences(then["settings"], now["settings"])
        if then["job"] != now["job"]:
            names = [it for it in names if not _may_follow_the_job(it)]
        # It may start from what an earlier fit has trained, and that one has turned out otherwise.
        return names + ["its first weights"] * (self._has_strayed and then["weights"] != now["weights"])


def _changes_settings(key: str) -> bool:
    return not key.startswith("sagemaker") and not re.search(
        "timeout|checkpoint-every|restarts|resume-from|allow-lost|check-export", key
    )


def _may_follow_the_job(name: str) -> bool:
    is_data = name.startswith(("train_dataloader", "val_dataloader", "callbacks", "trainer"))
    return is_data or never_matters(canonical(re.findall(r"\w+", name)[-1]))


def _checksum(*values: Any) -> int:
    return zlib.crc32(repr(values).encode())
