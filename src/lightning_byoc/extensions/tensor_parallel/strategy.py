"""Gives `configure_model` the device mesh of Lightning's ModelParallelStrategy, and trains what it builds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from lightning_byoc.compat.pytorch import set_timeout
from lightning_byoc.compat.trainer import materialize, set_device_mesh
from lightning_byoc.extensions._dtensors import DTensorStrategy
from lightning_byoc.extensions._model_parallel import has_weights
from lightning_byoc.extensions._paging import WeightPager
from lightning_byoc.runtime.distributed import NO_TIMEOUT
from lightning_byoc.sagemaker.failure import JobError


class TensorParallelStrategy(DTensorStrategy):
    def __init__(self, size: int | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        ranks = self._ranks
        size = size or ranks.per_host
        if ranks.world % size:
            raise JobError(f"tensor-parallel-size is {size}, which does not divide {ranks.world} rank(s).")
        ranks.model_parallel_size, ranks.repeats_steps = size, True
        self._not_yet_averaged: list[Tensor] = []

    @cached_property
    def device_mesh(self) -> DeviceMesh:
        grid = torch.arange(self._ranks.world).view(-1, self._ranks.model_parallel_size)
        mesh = DeviceMesh(self.root_device.type, grid, mesh_dim_names=("data_parallel", "tensor_parallel"))
        for group in mesh.get_all_groups():
            set_timeout(group, NO_TIMEOUT)
        return mesh

    def setup_environment(self) -> None:
        super().setup_environment()
        if not is_overridden("configure_model", self._module):
            raise JobError("strategy=tensor-parallel needs a configure_model that uses self.device_mesh.")
        set_device_mesh(self._module, self.device_mesh)

    @contextmanager
    def model_sharded_context(self) -> Iterator[None]:
        """The model splits itself as it is built, so nothing is paged."""
        if not self._is_split:
            self._remember_unsplit()
        yield

    def _split(self, pager: WeightPager) -> None:
        with_weights = {name for name, child in self._module.named_children() if has_weights(child)}
        if self._hooks_need_full_model and with_weights - self._unsplit.keys():
            raise JobError(
                "the hooks export and report need the complete model, so with strategy=tensor-parallel "
                "its layers must be built in __init__, and only split in configure_model."
            )
        materialize(self._module, self.root_device)
        vars(self.precision_plugin)["clip_grad_by_norm"] = _clip_by_norm
        if self._ranks.replicas > 1:
            self._correct_for_a_summing_backend(self.device_mesh.get_group("data_parallel"))
            self._not_yet_averaged = [it for it in self._module.parameters() if not self._is_fsdps(it)]

    def _is_fsdps(self, parameter: Tensor) -> bool:
        names = parameter.device_mesh.mesh_dim_names if isinstance(parameter, DTensor) else None
        return isinstance(parameter, DTensor) and names != ("tensor_parallel",)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Lightning would leave each replica to train its own copy of what `fully_shard` does not cover."""
        for parameter in self._not_yet_averaged:
            if parameter.requires_grad:
                parameter.register_hook(self._averaged)
        self._not_yet_averaged = [it for it in self._not_yet_averaged if not it.requires_grad]

    def _averaged(self, gradient: Tensor) -> Tensor:
        gradient = (gradient / (self._ranks.replicas * self._loss_scale)).contiguous()
        local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
        dist.all_reduce(local, group=self.device_mesh.get_group("data_parallel"))
        return gradient


def _clip_by_norm(optimizer: Optimizer, limit: float) -> None:
    """torch's own cannot mix plain gradients with those on one mesh or another."""
    gradients = [it.grad for group in optimizer.param_groups for it in group["params"] if it.grad is not None]
    norms = [torch.linalg.vector_norm(it) for it in gradients]
    total = torch.stack([it.full_tensor() if isinstance(it, DTensor) else it for it in norms]).norm()
    for gradient in gradients:
        local = gradient.to_local() if isinstance(gradient, DTensor) else gradient
        local.detach().mul_((limit / (total + 1e-6)).clamp(max=1))
