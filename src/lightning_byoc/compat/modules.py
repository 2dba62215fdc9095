"""What torch, Lightning and torchmetrics keep in a module, as far as an exported one must differ."""

from typing import Any

from lightning import LightningDataModule, LightningModule, Trainer
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.modules.module import _WrappedHook
from torch.nn.utils import parametrize
from torchmetrics import Metric

from lightning_byoc.compat.attributes import frameworks_own

# The other attributes that Lightning gives a module belong to its Trainer.
_KEPT = {"_dtype", "_device", "_hparams_name", "_strict_loading"}
_METRICS_SYNC = {"_cache": None, "_forward_cache": None, "_computed": None, "process_group": None}


def module_state(module: Any) -> Any:
    """What a pickle of the module holds, without its ties to a Trainer, a compiler or other ranks."""
    cls: Any = type(module)
    restores_itself = isinstance(module, nn.Module) and cls.__setstate__ is not nn.Module.__setstate__
    # A parametrized layer refuses to be pickled.
    if restores_itself and not parametrize.is_parametrized(module):
        state = module.__getstate__()
    else:
        state = vars(module)
    if not isinstance(state, dict):
        return state
    dropped = {*frameworks_own(cls) - _KEPT, "_compiled_call_impl"}
    state = {name: it for name, it in state.items() if name not in dropped and "__composable_api" not in name}
    if isinstance(module, Metric):
        lists = [name for name, it in module.metric_state.items() if isinstance(it, list)]
        state |= _METRICS_SYNC | {name: [] for name in lists if not module._persistent[name]}
    return state


def base_name(module: Any) -> str:
    bases = (LightningModule, LightningDataModule, nn.Module)
    return next(it.__name__ for it in bases if isinstance(module, it))


def is_hook_table(name: str) -> bool:
    return name.endswith("hooks") and name in vars(nn.Module())


def unwrapped_hook(hook: Any) -> Any:
    return hook.hook if type(hook) is _WrappedHook else hook


def own_class(value: Any) -> type:
    """FSDP gives each module that it shards a class of its own, whose last base is the module's."""
    cls = type(value)
    is_made_up = cls.__module__.startswith("torch.distributed.") and cls.__name__.startswith("FSDP")
    return cls.__bases__[-1] if is_made_up else cls


def before_compiling(value: Any) -> Any:
    """The module or function that `torch.compile` was given, or None for anything else."""
    if isinstance(value, OptimizedModule):
        return value._orig_mod
    return getattr(value, "__dict__", {}).get("_torchdynamo_orig_callable") if callable(value) else None


def as_tensor_of(cls: Any, content: Tensor, requires_grad: bool) -> Tensor:
    """A subclass of Parameter may have any constructor."""
    tensor: Tensor = Tensor._make_subclass(cls, content, requires_grad)
    return tensor


def saved_hyperparameters(module: Any) -> dict[str, Any] | None:
    """None if it has never called `save_hyperparameters`."""
    return dict(module.hparams) if "_hparams_initial" in vars(module) else None


def set_progress(trainer: Trainer, epoch: int, step: int) -> None:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    epochs.processed = epoch
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.manual_optimization.optim_step_progress.total.completed = step
