"""What a model is, and what it computes. The trained model and the loaded one go through the same steps."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import LightningModule
from torch import Tensor, nn

from lightning_byoc.compat.modules import before_compiling, own_class
from lightning_byoc.compat.patching import patch_method
from lightning_byoc.inference.objects.rebuild import Uncompiled
from lightning_byoc.inference.prediction.examples import copied
from lightning_byoc.inference.prediction.find_inputs import answers_for, find_inputs
from lightning_byoc.inference.prediction.inputs import Inputs
from lightning_byoc.inference.prediction.outputs import difference, plain_values
from lightning_byoc.inference.prediction.scorer import Scorer, call_step, defines
from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.seeds import seeded

_STEPS = {"predict": "predict_step", "validate": "validation_step", "train": "training_step"}


@dataclass
class Examination:
    # Each module's class, and each weight's checksum, by name.
    tree: dict[str, str]
    weights: dict[str, int] = field(default_factory=dict)
    # Which step has run, with what it and the model's layers gave, and the error that ended it.
    step: str = ""
    outputs: list[Any] = field(default_factory=list)
    error: str = ""
    inputs: dict[str, Any] | None = None
    reads_progress: bool = False

    def difference_from(self, trained: "Examination", outputs_count: bool = True) -> str | None:
        """The end of a sentence that begins with "the exported model"."""
        for name, kind in trained.tree.items():
            if self.tree.get(name, kind) != kind:
                return f"has a {self.tree[name]} as '{name}', where the trained one has a {kind}"
        for name, value in trained.weights.items():
            if self.weights.get(name) != value:
                return f"differs from the trained one in '{name}'"
        if trained.step and self.error:
            return f"fails in {trained.step}: {self.error}"
        # A step may end early at what only training has, such as a logger.
        count = min(len(self.outputs), len(trained.outputs)) if trained.step != "predict_step" else None
        found = outputs_count and trained.step and difference(self.outputs[:count], trained.outputs[:count])
        return f"gives other outputs in {trained.step} than the trained one: {found}" if found else None


def tree_of(model: nn.Module) -> dict[str, str]:
    return {name: _class_name(it) for name, it in model.named_modules(remove_duplicate=False)}


def _class_name(module: nn.Module) -> str:
    is_compiled = isinstance(module, Uncompiled) or before_compiling(module) is not None
    return "compiled module" if is_compiled else own_class(module).__name__


def examine(
    model: LightningModule,
    data: Any,
    examples: Mapping[str, Any],
    config: Mapping[str, Any],
    trained: Examination | None = None,
) -> Examination:
    """With `trained`, the model has to get through the step that the trained one did."""
    # Compiling for a few records would take longer than the rest of the check.
    with torch.compiler.set_stance("force_eager"):
        return _examine(model, data, examples, config, trained)


def _examine(
    model: LightningModule,
    data: Any,
    examples: Mapping[str, Any],
    config: Mapping[str, Any],
    trained: Examination | None,
) -> Examination:
    weights = {name: checksum(it) for name, it in model.state_dict().items() if isinstance(it, Tensor)}
    result, scorer = Examination(tree_of(model), weights), Scorer(model, data, config)
    with seeded(0):
        scorer.start()
    found = find_inputs(scorer, examples)
    if found:
        result.step, result.outputs, result.inputs = (
            "predict_step",
            plain_values(found[1]),
            found[0].as_json(),
        )
    if trained and trained.inputs and not found:
        try:
            answers_for(scorer, Inputs.read(trained.inputs), examples)
        except Exception as error:
            result.error = _described(error)
    elif not found:
        for stage, name in _STEPS.items():
            is_due = name == trained.step if trained else not result.outputs
            if is_due and stage in examples and (stage == "predict" or defines(model, name)):
                result.outputs, result.error = _run_step(scorer, name, examples[stage])
                if result.error and not trained:
                    result.outputs, result.error = [], ""
                result.step = name if result.outputs else ""
    result.reads_progress = scorer.trainer.was_asked_for_progress
    return result


def _run_step(scorer: Scorer, name: str, batch: Any) -> tuple[list[Any], str]:
    """What its layers return, what it logs and what it returns. Only an error within a layer counts."""
    model, depth = scorer.model, 0
    seen: list[Any] = []

    def enter(*_: Any) -> None:
        nonlocal depth
        depth += 1

    def leave(_module: nn.Module, _inputs: Any, output: Any) -> None:
        nonlocal depth
        depth -= 1
        seen.extend(() if depth else plain_values(output))

    def log(_name: str, value: Any, *_: Any, **__: Any) -> None:
        seen.extend(plain_values(value))

    with ExitStack() as during, torch.no_grad(), seeded(0), scorer.precision.forward_context():
        during.enter_context(patch_method(model, "log", log))
        for module in (it for it in model.modules() if not isinstance(it, torch.jit.ScriptModule)):
            during.callback(module.register_forward_pre_hook(enter).remove)
            during.callback(module.register_forward_hook(leave).remove)
        try:
            seen += plain_values(call_step(getattr(model, name), scorer.transfer(copied(batch))))
        except Exception as error:
            return seen, _described(error) if depth or name == "predict_step" else ""
    return seen, ""


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
