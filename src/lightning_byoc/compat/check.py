"""An override of a name that upstream has renamed does nothing, so a job first looks for each name."""

import warnings
from importlib.metadata import version
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

SUPPORTED = "lightning>=2.6.6,<2.7"
# Each owner, the arguments that make an instance of it if its constructor sets the names, and the names.
PRIVATE_NAMES: list[tuple[str, list[Any] | None, str]] = [
    ("lightning:Trainer", None, "_run _evaluation_loop"),
    ("lightning:LightningModule", [], "_device_mesh"),
    ("lightning.fabric.utilities.init", None, "_materialize_distributed_module"),
    (
        "lightning.pytorch.utilities.data",
        None,
        "_update_dataloader _extract_batch_size _is_dataloader_shuffled",
    ),
    ("lightning.fabric.utilities.data", None, "_auto_add_worker_init_fn"),
    ("lightning.pytorch.strategies.ddp", None, "_sync_module_states"),
    ("lightning.pytorch.trainer.call", None, "_call_strategy_hook"),
    ("lightning.pytorch.utilities:CombinedLoader", [[]], "_iterables _spec _mode"),
    (
        "lightning.pytorch.loops:_FitLoop",
        [None],
        "setup_data on_run_start load_state_dict _combined_loader _last_train_dl_reload_epoch "
        "on_save_checkpoint _load_combined_loader_states _combined_loader_states_to_load "
        "epoch_loop.reset epoch_loop.on_run_start epoch_loop.on_advance_end epoch_loop._results "
        "epoch_loop._broadcast_sigterm_tensor epoch_loop._should_check_val_fx "
        "epoch_loop.val_loop.setup_data epoch_loop.val_loop.on_run_end epoch_loop.val_loop._results "
        "epoch_loop.val_loop.on_run_start epoch_loop.val_loop._max_batches "
        "on_advance_start _data_source epoch_loop.val_loop._last_val_dl_reload_epoch "
        "epoch_loop.automatic_optimization._training_step",
    ),
    ("lightning.pytorch.loops:_FitLoop", None, "skip done"),
    ("lightning.pytorch.loops.training_epoch_loop", None, "is_param_in_hook_signature"),
    (
        "lightning.pytorch.trainer.connectors",
        None,
        "data_connector._parse_num_batches signal_connector._SignalConnector.register_signal_handlers "
        "logger_connector._LoggerConnector.update_train_step_metrics "
        "data_connector._get_distributed_sampler data_connector._worker_check",
    ),
    (
        "lightning.pytorch.trainer.trainer:_CheckpointConnector",
        [None],
        "_loaded_checkpoint _restore_modules_and_callbacks",
    ),
    ("lightning.pytorch.trainer.trainer:_ResultCollection", None, "log metrics reset"),
    (
        "torch.nn.parallel:DistributedDataParallel",
        None,
        "_sync_buffers _remove_autograd_hooks will_sync_module_buffers",
    ),
    ("torch.utils.data:DataLoader", [[]], "_iterator _get_iterator"),
    ("lightning.pytorch.utilities.combined_loader", None, "_shutdown_workers_and_reset_iterator"),
    ("torchmetrics:MeanMetric", [], "_sync_dist _update_count _forward_cache _reduce_states _reductions"),
    ("torchmetrics:MeanMetric", [], "_computed _defaults _wrap_update _persistent _cache"),
    ("lightning.pytorch.trainer.trainer:_LoggerConnector", [None], "_first_loop_iter"),
    ("lightning.pytorch.loggers:CSVLogger", ["."], "_version"),
    ("lightning:LightningModule", [], "_dtype _device _strict_loading _compiled_call_impl"),
]


def check_private_names() -> None:
    for path, arguments, names in PRIVATE_NAMES:
        try:
            with warnings.catch_warnings(record=True):  # none of them is about the user's code
                owner = resolve_name(path) if arguments is None else resolve_name(path)(*arguments)
            attrgetter(*names.split())(owner)
        except (ImportError, AttributeError, TypeError) as error:
            installed = ", ".join(f"{it} {version(it)}" for it in ("lightning", "torch", "torchmetrics"))
            raise ImportError(
                f"lightning-byoc supports {SUPPORTED}. With {installed}, {path} has changed: {error}"
            ) from None
