"""FSDP2, applied to a model's child modules from outside."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from lightning_byoc.compat.pytorch import is_view
from lightning_byoc.extensions._dtensors import DTensorStrategy
from lightning_byoc.extensions._model_parallel import has_weights
from lightning_byoc.extensions._paging import WeightPager
from lightning_byoc.runtime.stopwatch import Part
from lightning_byoc.sagemaker.failure import JobError

_LISTS = (nn.ModuleList, nn.ModuleDict)


class _Root(nn.Module):
    """Holds the weights that belong to no single child, and gathers them for the length of a step."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, step: Callable[[], Any]) -> Any:
        return step()


class FSDP2Strategy(DTensorStrategy):
    def _split(self, pager: WeightPager) -> None:
        model = self._module
        # An earlier Trainer of the script may have sharded it.
        if not any(isinstance(parameter, DTensor) for parameter in model.parameters()):
            self._shard(model)
        self._correct_for_a_summing_backend(dist.group.WORLD)

    def _shard(self, model: Any) -> None:
        uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
        is_own = {child: _shares_nothing(child, uses) for child in _called(model)}
        blocks = {child: list(_blocks(child, uses)) for child in is_own}
        _refuse_what_cannot_be_sharded(model, [child for child in is_own if is_own[child]])
        uses.clear()  # it would keep every complete weight alive
        self._remember_unsplit()
        assert dist.group.WORLD
        mesh = DeviceMesh.from_group(dist.group.WORLD, self.root_device.type)
        for child in is_own:
            for unit in (*blocks[child], *[child] * is_own[child]):
                unit.register_forward_hook(_without_views)
                fully_shard(unit, mesh=mesh, reshard_after_forward=True)
                self._time_gathering(unit)
        if not all(isinstance(parameter, DTensor) for parameter in model.parameters()):
            fully_shard(root := _Root(model), mesh=mesh)
            self._time_gathering(root)
            vars(model)["_fsdp_root"] = partial(_within, root)

    def _time_gathering(self, unit: nn.Module) -> None:
        """FSDP's own hook, which waits for the other ranks' shards, runs between these two."""
        stopwatch, began = self._ranks.stopwatch, [0.0]
        unit.register_forward_pre_hook(lambda *_: began.__setitem__(0, monotonic()), prepend=True)
        unit.register_forward_pre_hook(lambda *_: stopwatch.waited(Part.OTHER_RANKS, monotonic() - began[0]))

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathering(partial(super().training_step, *args, **kwargs))

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._gathering(partial(super().predict_step, *args, **kwargs))

    def _evaluate(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        return self._gathering(partial(super()._evaluate, step, *args, **kwargs))

    def _gathering(self, step: Callable[[], Any]) -> Any:
        within_root = vars(self._module).get("_fsdp_root")
        return within_root(step) if within_root else step()

    def on_exception(self, exception: BaseException) -> None:
        if "mixed torch.Tensor and DTensor" in str(exception):
            exception.args = (
                "strategy=fsdp cannot shard a child module whose weights or inner layers are used without "
                f"calling that module. Make those layers children themselves. ({exception})",
            )


def _within(root: Any, step: Callable[[], Any]) -> Any:
    output = root(step)
    # A backward pass does this itself.
    if not root.model.trainer.training:
        root.reshard()
    return output


def _without_views(_module: nn.Module, _inputs: Any, output: Any) -> Any:
    """Changing a view in place, as `ReLU(inplace=True)` does, drops the hook that FSDP put on it."""
    return output.clone() if isinstance(output, Tensor) and is_view(output) else None


def _called(owner: nn.Module) -> Iterator[nn.Module]:
    """FSDP gathers a module's weights when it is called, and a list of modules or weights never is."""
    for child in filter(has_weights, owner.children()):
        if not isinstance(child, nn.ParameterList | nn.ParameterDict):
            yield from _called(child) if isinstance(child, _LISTS) else [child]


def _blocks(module: nn.Module, uses: Counter[Any]) -> Iterator[nn.Module]:
    """The members of its stacks of layers. Gathered one by one, they are never all on a device."""
    is_stack = isinstance(module, nn.Sequential | nn.ModuleList)
    for child in filter(has_weights, module.children()):
        if not is_stack or isinstance(child, (nn.Sequential, *_LISTS)):
            yield from _blocks(child, uses)
        elif _shares_nothing(child, uses):
            yield child


def _shares_nothing(module: nn.Module, uses: Counter[Any]) -> bool:
    """A weight that is tied to one outside the module stays with whatever is around both."""
    inside = Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))
    return all(uses[parameter] == count for parameter, count in inside.items())


def _refuse_what_cannot_be_sharded(model: Any, units: list[nn.Module]) -> None:
    in_units = {parameter for unit in units for parameter in unit.parameters()}
    for name, parameter in model.named_parameters():
        if not parameter.ndim:
            raise JobError(
                f"strategy=fsdp cannot shard '{name}', which is a single number. Give it shape [1]."
            )
        if parameter not in in_units and not model.automatic_optimization:
            raise JobError(
                f"strategy=fsdp cannot shard '{name}' under manual optimization, because it belongs to no "
                "single child module. Move it into one."
            )
