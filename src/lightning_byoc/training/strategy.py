"""DDP in which every sample counts once, however unevenly the samples fall on the ranks."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import LBFGS

from lightning_byoc.checkpoints.reparametrization import fit_to
from lightning_byoc.checkpoints.serialization import Unsaveable, from_plain, to_plain
from lightning_byoc.checkpoints.staging import copy_to_cpu, weights_on_cpu
from lightning_byoc.compat.patching import patch_method
from lightning_byoc.compat.pytorch import fix_gradient_buckets, release_ddp, time_buffer_exchange
from lightning_byoc.compat.trainer import BEFORE_SETUP, callbacks_of
from lightning_byoc.runtime.distributed import broadcast_buffers
from lightning_byoc.runtime.inspection import calls_all_gather, step_sets_attributes
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.runtime.seeds import derive_seed, seed_all
from lightning_byoc.runtime.stopwatch import Part
from lightning_byoc.sagemaker.settings import Settings
from lightning_byoc.training.metrics import MetricAggregator


class SampleWeightedDDP(DDPStrategy):
    splits_model = False
    example_input: Any = None

    def __init__(self, settings: Settings, metrics: MetricAggregator, ddp_options: dict[str, Any]) -> None:
        ours = {"find_unused_parameters": settings.find_unused_parameters, "gradient_as_bucket_view": True}
        options: dict[str, Any] = ours | ddp_options
        super().__init__(cluster_environment=TorchElasticEnvironment(), **options)
        self._settings = settings
        self._ranks = metrics.ranks
        self._loaders = metrics.loaders
        self._metrics = metrics
        self._finds_unused = options["find_unused_parameters"]
        self._averages_periodically = bool(options.get("model_averaging_period"))
        self._last_output: Any = None
        self._watched: set[Any] = set()
        self._loss_scale = 1.0
        self._watching = ExitStack()
        self._gradients_done_at = 0.0
        self._ranks.lockstep = settings.collectives_in_steps and self._ranks.world > 1

    @property
    def _module(self) -> Any:
        return self.lightning_module

    # The JobStrategy protocol

    @property
    def has_replicas(self) -> bool:
        return self.world_size > 1 and not self.splits_model and not self._averages_periodically

    def copy_weights(self) -> StateDict | None:
        return weights_on_cpu(self._module.state_dict()) if self.is_global_zero else None

    def own_part(self, weights: StateDict) -> StateDict:
        return weights

    def full_tensor(self, part: Any) -> Any:
        return part

    def load_weights(self, weights: StateDict | None) -> None:
        # Lightning sends the tensors to the other ranks before it tests, but nothing else.
        rest = {name: None if isinstance(it, Tensor) else it for name, it in (weights or {}).items()}
        rest = self._ranks.broadcast(rest, 0)
        fit_to(self._module, rest)
        own = weights or {name: value for name, value in rest.items() if value is not None}
        self._module.load_state_dict(own, strict=weights is not None)

    @contextmanager
    def full_model(self, weights: StateDict) -> Iterator[None]:
        yield

    def any_in_step(self, flag: bool) -> bool:
        return bool(self._ranks.all_reduce_max(flag)[0]) if self._ranks.lockstep else flag

    # Setting up

    def setup_environment(self) -> None:
        super().setup_environment()
        # Lightning uses no_grad on gloo and inference mode on NCCL, whose tensors training cannot update.
        trainer = self._module.trainer
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False
        users_code = [*self._module.modules(), *callbacks_of(self._module.trainer)]
        if self._ranks.replicas > 1 and self._ranks.model_parallel_size == 1:
            self._ranks.lockstep |= any(map(calls_all_gather, {type(part) for part in users_code}))

    def configure_ddp(self) -> None:
        if self.world_size > 1:
            self._parameters = list(self._module.parameters())
            self._trainable = [parameter.requires_grad for parameter in self._parameters]
            super().configure_ddp()
            assert isinstance(self.model, DistributedDataParallel)
            time_buffer_exchange(self.model, self._ranks.waiting)
            self._watch_last_gradient()
            # On GPUs, DDP's own grouping hides the exchange behind the backward pass, which matters more.
            if self.root_device.type == "cpu" and not self._finds_unused:
                fix_gradient_buckets(self.model)

    def _watch_last_gradient(self) -> None:
        """The first layer's gradient comes last. From then on, a backward pass only waits for the others."""

        def note(_: Tensor) -> None:
            self._gradients_done_at = time.monotonic()

        self._watching.close()
        if trainable := [it for it in self._parameters if it.requires_grad]:
            self._watching.callback(trainable[0].register_post_accumulate_grad_hook(note).remove)

    def teardown(self) -> None:
        self._watching.close()
        super().teardown()

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        # Only one rank on each host runs `prepare_data`, but a `random_split` in `setup` must come out
        # the same on every rank and in every stage.
        if args == (BEFORE_SETUP,):
            seed_all(derive_seed(self._loaders.seed, "setup"))
        self._ranks.barrier()

    def on_train_start(self) -> None:
        # Up to here all ranks drew the same numbers. Their dropout masks must differ.
        seed_all(derive_seed(self._loaders.seed, "rank", self._ranks.replica))

    def process_dataloader(self, dataloader: object) -> Any:
        if self._module.trainer.predicting:
            return dataloader
        return self._loaders.distribute(dataloader, needs_real_filler=not self._can_skip_training_step())

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        fit_to(self._module, checkpoint["state_dict"])
        super().load_model_state_dict(checkpoint, strict)

    # Steps

    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        # Lightning calls this once for each batch, even for a None, which gets no other hook.
        if not self._module.trainer.predicting:
            batch = self._loaders.advance(batch, dataloader_idx)
        return super().batch_to_device(batch, device, dataloader_idx)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """DDP averages only the parameters that were trainable when it wrapped the model."""
        if not isinstance(self.model, DistributedDataParallel):
            return
        trainable = [parameter.requires_grad for parameter in self._parameters]
        # Manual optimization may freeze one network after the other, which needs no new wrapper.
        unfrozen = any(now and not then for now, then in zip(trainable, self._trainable, strict=True))
        if unfrozen or (self._module.automatic_optimization and trainable != self._trainable):
            release_ddp(self.model)
            self.model = self._module
            self.configure_ddp()

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._loaders.model_fetches:
            with self._metrics.ignoring_filler():
                output = super().training_step(*args, **kwargs)
        elif self._loaders.weight.samples:
            with self._watching_forward():
                output = super().training_step(*args, **kwargs)
        else:
            step = self._empty_step if self._can_skip_training_step() else self._module.training_step
            with self._metrics.weighing(0), patch_method(self._module, "training_step", step):
                return super().training_step(*args, **kwargs)
        self._last_output = output if isinstance(output, dict) else None
        self._metrics.record_loss(output)
        return output

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        # DDP averages over ranks. Weighting each rank by its samples makes that the average over samples.
        if (scale := self._loss_scale * self._loaders.weight.share * self._ranks.replicas) != 1:
            closure_loss = closure_loss * scale
        self._gradients_done_at = 0
        loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        if self._gradients_done_at:
            self._ranks.stopwatch.waited(Part.OTHER_RANKS, time.monotonic() - self._gradients_done_at)
        return loss

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """An optimizer that looks at the loss, as L-BFGS does, must see the same loss on every rank."""

        def global_loss() -> Any:
            if not isinstance(loss := closure(), Tensor):
                return loss
            share = self._loaders.weight.share / self._ranks.model_parallel_size
            return loss.new_tensor(self._ranks.all_reduce_sum(loss.item() * share if share else 0)[0])

        ignores_loss = type(optimizer).__module__.startswith("torch.") and not isinstance(optimizer, LBFGS)
        chosen = closure if ignores_loss or self.world_size == 1 else global_loss
        return super().optimizer_step(optimizer, chosen, *args, **kwargs)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """A rank with fewer rows repeats some, just as Lightning's DistributedSampler repeats samples."""
        if tensor.ndim and group in (None, dist.group.WORLD):
            rows = int(self._ranks.all_reduce_max(len(tensor))[0])
            if not len(tensor):
                tensor = torch.cat([tensor, tensor.new_zeros(rows, *tensor.shape[1:])])
            elif len(tensor) < rows:
                tensor = tensor[torch.arange(rows, device=tensor.device) % len(tensor)]
        return super().all_gather(tensor, group, sync_grads)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        """Hosts share no disk, so a file that rank 0 wrote is sent to the ranks that lack it."""
        present = self._ranks.gather(get_filesystem(checkpoint_path).exists(checkpoint_path))
        if all(present) or not any(present):
            return super().load_checkpoint(checkpoint_path, weights_only)
        holder = present.index(True)
        loaded = super().load_checkpoint(checkpoint_path, weights_only) if self._ranks.rank == holder else {}
        return self._ranks.broadcast(loaded, holder)

    def on_validation_start(self) -> None:
        # All ranks must score the weights that rank 0 would export, running statistics included.
        if self.world_size > 1:
            broadcast_buffers(self._module, 0)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(self._module.validation_step, *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(self._module.test_step, *args, **kwargs)

    def _evaluate(self, step: Any, *args: Any, **kwargs: Any) -> Any:
        # Not through DDP's forward, which starts a collective that a rank with no batch would never join.
        precision = self.precision_plugin.val_step_context()
        with precision, self._metrics.ignoring_filler(), self._watching_forward():
            return step(*args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        if "Expected to have finished reduction" in str(exception):
            advice = "some parameters took no part in the loss. Set find-unused-parameters to true."
            exception.args = (advice,)

    @contextmanager
    def _watching_forward(self) -> Iterator[None]:
        """Keep what the model is called with in the first step of training, or else of validation."""
        stage = self._module.trainer.state.stage
        model = self._module
        if stage in self._watched or self.example_input or self.splits_model or self._settings.compile:
            yield
            return
        self._watched.add(stage)

        forward = model.forward

        def watching(*arguments: Any, **keywords: Any) -> Any:
            with suppress(Unsaveable):
                self.example_input = self.example_input or from_plain(
                    to_plain((arguments, keywords), snapshot=copy_to_cpu)
                )
            return forward(*arguments, **keywords)

        with patch_method(model, "forward", watching):
            yield

    def _can_skip_training_step(self) -> bool:
        """Otherwise a rank with no samples runs the real step on a filler batch, with no weight."""
        return (
            self._module.automatic_optimization
            and not self._ranks.lockstep
            and not step_sets_attributes(self._module.__class__)
            and not any(
                isinstance(part, nn.SyncBatchNorm) or getattr(part, "sparse", False) is True
                for part in self._module.modules()
            )
        )

    def _empty_step(self, *_: Any, **__: Any) -> dict[str, Any]:
        """Join the other ranks' gradient exchange with zeros."""
        parameters = [parameter for parameter in self._module.parameters() if parameter.requires_grad]
        # A zero gradient is not the same as none: with momentum, it moves a parameter nobody used.
        touched = parameters[:1] if self._finds_unused else parameters
        zero = torch.stack([parameter.flatten()[:0].sum().float() for parameter in touched]).sum()
        # Batch-end hooks may look for the keys that the real step returns.
        return {**(self._last_output or {}), "loss": zero}
