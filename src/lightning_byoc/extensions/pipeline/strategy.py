"""A pipeline: each rank of a replica keeps one stage's weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_byoc.compat.loop_state import batch_index
from lightning_byoc.data.loaders import Loader
from lightning_byoc.extensions._model_parallel import ModelParallelBase, placeholder
from lightning_byoc.extensions._paging import WeightPager
from lightning_byoc.extensions.pipeline.microbatches import Microbatches
from lightning_byoc.extensions.pipeline.options import PipelineOptions
from lightning_byoc.extensions.pipeline.stages import Stages
from lightning_byoc.runtime.distributed import NO_TIMEOUT, broadcast_buffers, sched_batch
from lightning_byoc.runtime.seeds import derive_seed
from lightning_byoc.sagemaker.failure import JobError


class PipelineStrategy(ModelParallelBase):
    _pipeline: Any
    _dp_group: Any

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._options = PipelineOptions.in_effect(self._settings)
        self._ranks.model_parallel_size = self._options.partitions
        self._metrics.training.adds_up_steps = True

    def process_dataloader(self, dataloader: object) -> Loader:
        loader = super().process_dataloader(dataloader)
        if loader.training and loader.batch_size:
            self._options.check_batch_size(loader.batch_size)
        return loader

    def _split(self, pager: WeightPager) -> None:
        ranks, model = self._ranks, self._module
        if not model.automatic_optimization:
            raise JobError(
                "strategy=pipeline runs the backward pass itself, so it needs automatic_optimization."
            )
        self._stages = Stages(model, ranks.model_parallel_size)
        owners = self._stages.owners
        self._others = {name for name, stage in owners.items() if stage != ranks.model_parallel_rank}
        grid = torch.arange(ranks.world).view(-1, ranks.model_parallel_size)
        # The ranks of this replica, and those that hold this stage in every replica.
        with sched_batch() if self.root_device.type == "cpu" else nullcontext():
            self._pipeline = dist.new_subgroups_by_enumeration(grid.tolist(), NO_TIMEOUT)[0]
            self._dp_group = dist.new_subgroups_by_enumeration(grid.T.tolist(), NO_TIMEOUT)[0]
        self._microbatches = Microbatches(
            self._stages, self._options, ranks, self._pipeline, self.root_device
        )
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._drop_other_stages(pager.restore)
        vars(self.precision_plugin)["clip_grad_by_norm"] = self._clip_by_norm

    def training_step(self, batch: Any, *more: Any) -> Any:
        model, weight, trainer = self._module, self._loaders.weight, self._module.trainer
        accumulated = batch_index(trainer) % trainer.accumulate_grad_batches
        if not accumulated:
            model.zero_grad()
        loader = self._loaders.train[0]
        place = trainer.current_epoch, loader.position, self._ranks.replica
        seed = derive_seed(self._settings.seed, "step", *place)

        def step(microbatch: Any, samples: int) -> Any:
            with self._metrics.weighing(samples):
                return model.training_step(microbatch, *more)

        with self.precision_plugin.train_step_context():
            scale = self._ranks.replicas / weight.total / trainer.accumulate_grad_batches
            loss = self._microbatches.run(step, batch, weight.samples, loader.batch_size or 1, scale, seed)
        for name, parameter in model.named_parameters():
            if name in self._others and parameter.grad is not None:
                raise JobError(
                    f"strategy=pipeline computes the loss on the last stage, which does not hold '{name}'. "
                    "Use the optimizer's weight decay for a penalty, or strategy=ddp."
                )
        # Lightning clears gradients between this step and `backward`, so they are set aside until then.
        self._gradients = [(p, p.grad) for p in model.parameters() if p.grad is not None]
        model.zero_grad()
        self._metrics.record_loss(loss)
        return loss

    def backward(self, closure_loss: Tensor, *_: Any, **__: Any) -> Tensor:
        self.precision_plugin.pre_backward(closure_loss, self._module)
        while self._gradients:
            parameter, gradient = self._gradients.pop()
            if self._ranks.replicas > 1:
                # What earlier batches left is the same in every replica, so the mean keeps it.
                dist.all_reduce(gradient, group=self._dp_group)
                gradient /= self._ranks.replicas
            parameter.grad = gradient
        loss: Tensor = self.precision_plugin.post_backward(closure_loss, self._module)
        return loss

    def _evaluate(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        with self._stages.standing_in(lambda inputs: self._microbatches.relay(inputs)[-1]):
            return super()._evaluate(step, *args, **kwargs)

    def before_validation_steps(self) -> None:
        stage = self._ranks.model_parallel_rank
        broadcast_buffers(self._stages.modules[stage], stage, self._dp_group)

    def any_in_step(self, flag: bool) -> bool:
        dist.all_reduce(count := torch.tensor(int(flag), device=self.root_device), group=self._pipeline)
        return bool(count)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        weights: dict[str, Any] = self._module.state_dict()
        owners, stage = self._stages.owners, self._ranks.model_parallel_rank
        # What no stage holds is the last one's, where the recipe's steps run to their end.
        last = self._ranks.model_parallel_size - 1
        weights.update(self._with_others({k: v for k, v in weights.items() if owners.get(k, last) == stage}))
        return weights

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved: dict[str, Any] = super().optimizer_state(optimizer)
        return saved | {"state": dict(sorted(self._with_others(saved["state"]).items()))}

    def _with_others(self, own: dict[Any, Any]) -> dict[Any, Any]:
        """This stage's values, and a placeholder for each tensor of the other stages."""
        stages = self._ranks.gather(apply_to_collection(own, Tensor, placeholder))
        return {key: value for stage in stages for key, value in stage.items()} | own

    def _layout(self, parameter: Tensor) -> Tensor:
        return parameter if parameter.numel() else placeholder(parameter)

    @contextmanager
    def _as_full_model(self, weights: dict[str, Any]) -> Iterator[None]:
        model = self._module.cpu()
        for name, parameter in model.named_parameters():
            parameter.data = weights[name]
        model.load_state_dict(weights)
        yield
        self._drop_other_stages(lambda _: None)

    def _drop_other_stages(self, page_in: Callable[[Tensor], None]) -> None:
        """They stay as empty tensors, so that the optimizer numbers its parameters as it does under DDP."""
        for name, parameter in self._module.named_parameters():
            page_in(parameter)
            if name in self._others:
                parameter.data, parameter.grad = parameter.new_empty(0), None

    def _clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        """By the norm of the whole model's gradient, as one process would."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        own_norm = torch.nn.utils.get_total_norm([p.grad for p in parameters])
        squared = own_norm.to(self.root_device).double() ** 2
        dist.all_reduce(squared, group=self._pipeline)
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, squared.sqrt().float())
