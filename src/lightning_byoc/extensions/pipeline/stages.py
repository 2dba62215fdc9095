"""Cut a model into a pipeline's stages, and let its own steps run with those stages elsewhere.

A step is plain code: it prepares an input, passes it through the layers, and scores the output. Here
the layers are stood in for, so that the step hands its input over and gets the pipeline's output back.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_byoc.compat.patching import patch_method
from lightning_byoc.extensions._model_parallel import has_weights
from lightning_byoc.sagemaker.failure import JobError

_RULE = "strategy=pipeline needs each step to pass one tensor through pipeline_stages(), in order"
# Runs a function on one stage, and gives its result to all of them.
OnStage = Callable[[int, Callable[[], Any]], Any]


class Stages:
    def __init__(self, model: Any, partitions: int) -> None:
        listed = list(model.pipeline_stages())
        if len(listed) < partitions:
            raise JobError(f"partitions is {partitions}, but pipeline_stages() gives {len(listed)}.")
        runs = np.array_split(range(len(listed)), partitions)
        self.modules = [nn.Sequential(*listed[run[0] : run[-1] + 1]) for run in runs]
        # The stage of each parameter and buffer, by its name in the model.
        self.owners = _owners(model, self.modules)
        layers = [layer for stage in listed for layer in _layers(stage)]
        # Layers that the model does not hold itself cannot be met in its steps. Its `forward` can.
        self._links = layers if set(layers) <= set(model.modules()) else [model]
        self.model = model
        self._position = 0
        self._output: Any = None
        self._computing = False

    @contextmanager
    def standing_in(self, compute: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Within this, a step's pass through all the stages is one call of `compute`."""
        self._position = 0
        with ExitStack() as stack:
            for module in {*self._links, *(layer for stage in self.modules for layer in _layers(stage))}:
                stack.enter_context(patch_method(module, "forward", partial(self._call, module, compute)))
            try:
                yield
            except (TypeError, AttributeError) as error:
                if not self._position:
                    raise
                raise self._broken("it does something of its own") from error
        if self._position:
            raise self._broken("it stops")

    def check_against_forward(self, inputs: Tensor, output: Tensor, on_stage: OnStage) -> None:
        """Stages that stand in for `forward` must compute what it does. Every stage must call this."""
        if self._links != [self.model]:
            return

        def call(module: nn.Module, stage: int, *arguments: Any, **named: Any) -> Any:
            compute = partial(type(module).forward, module, *arguments, **named)
            if self._computing:
                return compute()
            self._computing = True
            result = on_stage(stage, compute)
            self._computing = False
            return result

        with ExitStack() as patches:
            for path, module in self.model.named_modules():
                holders = {stage for name, stage in self.owners.items() if name.startswith(f"{path}.")}
                if len(holders) == 1:
                    patches.enter_context(patch_method(module, "forward", partial(call, module, *holders)))
            expected = self.model.forward(inputs.clone())
        tolerance = torch.finfo(output.dtype).eps ** 0.5
        is_alike = isinstance(expected, Tensor) and expected.shape == output.shape
        if not (is_alike and torch.allclose(expected.to(output.dtype), output, tolerance, tolerance)):
            raise JobError(
                "pipeline_stages() holds a layer that the model does not, so its stages stand in for "
                "forward, but they compute something else. Make them the same, or return only its own layers."
            )

    def _call(
        self, module: nn.Module, compute: Callable[[Tensor], Tensor], *inputs: Any, **named: Any
    ) -> Any:
        prepares_input = not self._position and module not in self._links[:1] and not has_weights(module)
        if self._computing or prepares_input:
            return type(module).forward(module, *inputs, **named)
        expected: Any = _Elsewhere if self._position else Tensor
        takes_one_tensor = not named and len(inputs) == 1 and isinstance(inputs[0], expected)
        if module is not self._links[self._position] or not takes_one_tensor:
            raise self._broken(f"it calls a {type(module).__name__} out of turn, or with other arguments")
        if not self._position:
            self._computing = True
            try:
                self._output = compute(inputs[0])
            finally:
                self._computing = False
        self._position = (self._position + 1) % len(self._links)
        output, self._output = (_Elsewhere(), self._output) if self._position else (self._output, None)
        return output

    def _broken(self, what: str) -> JobError:
        where = f"before layer {self._position + 1}, a {type(self._links[self._position]).__name__}"
        return JobError(f"{_RULE}, with nothing in between. This recipe differs {where}: {what}.")


class _Elsewhere:
    """Takes the place of a tensor between two layers. Any use of it fails, so no step is silently cut."""


def rows_of(batch: Any, count: int, rows: slice) -> Any:
    """Some samples of a batch that holds `count`."""
    if isinstance(batch, Tensor | np.ndarray):
        return batch[rows] if batch.shape[:1] == (count,) else batch
    if isinstance(batch, Mapping):
        return type(batch)({name: rows_of(part, count, rows) for name, part in batch.items()})  # type: ignore[call-arg]
    if not isinstance(batch, list | tuple):
        return batch
    if len(batch) == count and all(isinstance(item, str | int | float) for item in batch):
        return batch[rows]
    parts = [rows_of(part, count, rows) for part in batch]
    return type(batch)(*parts) if hasattr(batch, "_fields") else type(batch)(parts)


def _layers(module: nn.Module) -> list[nn.Module]:
    if type(module) is not nn.Sequential:
        return [module]
    return [layer for child in module for layer in _layers(child)]


def _owners(model: nn.Module, stages: list[nn.Sequential]) -> dict[str, int]:
    holders: dict[Tensor, set[int]] = {}
    for number, stage in enumerate(stages):
        for tensor in (*stage.parameters(), *stage.buffers()):
            holders.setdefault(tensor, set()).add(number)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, parameter in parameters.items():
        if (count := len(holders.get(parameter, ()))) > 1 or (not count and parameter.requires_grad):
            raise JobError(f"strategy=pipeline needs '{name}' in one stage, and it is in {count or 'none'}.")
    if not set(parameters.values()).issuperset(p for stage in stages for p in stage.parameters()):
        raise JobError("pipeline_stages() must return the model's own layers, and it made new ones.")
    tensors = parameters | dict(model.named_buffers(remove_duplicate=False))
    return {name: min(holders[tensor]) for name, tensor in tensors.items() if tensor in holders}
