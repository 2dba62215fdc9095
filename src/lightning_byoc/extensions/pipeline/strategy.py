"""A pipeline: each rank of a replica keeps one stage's weights, and files hold those of all."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor
from torch.optim import Optimizer

from lightning_byoc.contract.failure import JobError
from lightning_byoc.data.ranks import NEVER, patient_threads
from lightning_byoc.data.seeds import derive_seed
from lightning_byoc.strategies.microbatches import Microbatches
from lightning_byoc.strategies.split import Split
from lightning_byoc.strategies.stages import Stages
from lightning_byoc.training.internals import training_loader


class Pipelined(Split):
    _pipeline: Any
    _twins: Any

    def _split(self) -> None:
        ranks, model = self._ranks, self._module
        if not model.automatic_optimization:
            raise JobError(
                "strategy=pipeline runs the backward pass itself, so it needs automatic_optimization."
            )
        self._stages = Stages(model, ranks.stages)
        self._others = {name for name, stage in self._stages.owners.items() if stage != ranks.stage}
        grid = torch.arange(ranks.world).view(-1, ranks.stages)
        # The ranks of this replica, and those that hold this stage in every replica.
        with patient_threads() if self.root_device.type == "cpu" else nullcontext():
            self._pipeline, self._twins = (
                dist.new_subgroups_by_enumeration(rows.tolist(), NEVER)[0] for rows in (grid, grid.T)
            )
        self._microbatches = Microbatches(
            self._stages, self._settings, ranks, self._pipeline, self.root_device
        )
        self._gradients: list[tuple[Tensor, Tensor]] = []
        self._drop_other_stages()
        vars(self.precision_plugin)["clip_grad_by_norm"] = self._clip_by_norm

    def training_step(self, batch: Any, *more: Any) -> Any:
        model, share, trainer = self._module, self._ledger.share, self._module.trainer
        accumulated = trainer.fit_loop.epoch_loop.batch_idx % trainer.accumulate_grad_batches
        if not accumulated:
            model.zero_grad()
        loader = training_loader(trainer)
        seed = derive_seed(
            self._settings.seed, "step", trainer.current_epoch, loader.position, self._ranks.replica
        )

        def step(microbatch: Any, weight: int) -> Any:
            with self._ledger.weighing(weight):
                return model.training_step(microbatch, *more)

        with self.precision_plugin.train_step_context():
            scale = self._ranks.replicas / share.total / trainer.accumulate_grad_batches
            loss = self._microbatches.run(step, batch, share.samples, loader.batch_size or 1, scale, seed)
        for name, parameter in model.named_parameters():
            if name in self._others and parameter.grad is not None:
                raise JobError(
                    f"strategy=pipeline computes the loss on the last stage, which does not hold '{name}'. "
                    "Use the optimizer's weight decay for a penalty, or strategy=ddp."
                )
        # Lightning clears gradients between this step and `backward`, so they are set aside until then.
        self._gradients = [(p, p.grad) for p in model.parameters() if p.grad is not None]
        model.zero_grad()
        self._ledger.record_loss(loss)
        return loss

    def backward(self, closure_loss: Tensor, *_: Any, **__: Any) -> Tensor:
        self.precision_plugin.pre_backward(closure_loss, self._module)
        while self._gradients:
            parameter, gradient = self._gradients.pop()
            if self._ranks.replicas > 1:
                # What earlier batches left is the same in every replica, so the mean keeps it.
                dist.all_reduce(gradient, group=self._twins)
                gradient /= self._ranks.replicas
            parameter.grad = gradient
        loss: Tensor = self.precision_plugin.post_backward(closure_loss, self._module)
        return loss

    def _evaluate(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        with self._stages.standing_in(lambda inputs: self._microbatches.relay(inputs)[-1]):
            return super()._evaluate(step, *args, **kwargs)

    def on_validation_start(self) -> None:
        for buffer in self._stages.modules[self._ranks.stage].buffers():
            dist.broadcast(buffer, self._ranks.stage, self._twins)

    def any_stage(self, flag: bool) -> bool:
        dist.all_reduce(count := torch.tensor(int(flag), device=self.root_device), group=self._pipeline)
        return bool(count)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        weights: dict[str, Any] = self._module.state_dict()
        owners, stage = self._stages.owners, self._ranks.stage
        # What no stage holds is the last one's, where the recipe's steps run to their end.
        last = self._ranks.stages - 1
        weights.update(self._merged({k: v for k, v in weights.items() if owners.get(k, last) == stage}))
        return weights

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        saved: dict[str, Any] = super().optimizer_state(optimizer)
        return saved | {"state": dict(sorted(self._merged(saved["state"]).items()))}

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            own = {number: state for number, state in saved["state"].items() if parameters[number].numel()}
            optimizer.load_state_dict(saved | {"state": own})

    @contextmanager
    def whole_model(self, weights: dict[str, Any]) -> Iterator[None]:
        model = self._module.cpu()
        for name, parameter in model.named_parameters():
            parameter.data = weights[name]
        model.load_state_dict(weights)
        yield
        self._drop_other_stages()
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()

    def _own_part(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        current = self._module.state_dict()
        return {name: current[name] if name in self._others else value for name, value in weights.items()}

    def _drop_other_stages(self) -> None:
        """They stay as empty tensors, so that the optimizer numbers its parameters as it does under DDP."""
        for name, parameter in self._module.named_parameters():
            if name in self._others:
                parameter.data, parameter.grad = parameter.new_empty(0), None

    def _merged(self, own: dict[Any, Any]) -> dict[Any, Any]:
        """On rank 0, a copy of what the first replica's stages hold. Elsewhere, nothing."""
        if self.is_global_zero:
            parts = [copy.deepcopy(move_data_to_device(own, "cpu"))]
            parts += [self._ranks.receive(stage) for stage in range(1, self._ranks.stages)]
            return {key: value for part in parts for key, value in part.items()}
        if self._ranks.replica == 0:
            self._ranks.send(move_data_to_device(own, "cpu"), 0)
        return {}

    def _clip_by_norm(self, optimizer: Optimizer, limit: float) -> None:
        """By the norm of the whole model's gradient, as one process would."""
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        squared = (
            torch.nn.utils.get_total_norm([p.grad for p in parameters]).to(self.root_device).double() ** 2
        )
        dist.all_reduce(squared, group=self._pipeline)
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, squared.sqrt().float())
