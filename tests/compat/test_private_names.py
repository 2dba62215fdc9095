"""Each private upstream name in compat still behaves as that package expects."""

import signal
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback, ModelPruning
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import rank_zero_only
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torchmetrics import CatMetric, MeanMetric

from lightning_byoc.compat.checkpoints import dump_checkpoint, lottery_tickets, restore_again
from lightning_byoc.compat.data import with_sampler
from lightning_byoc.compat.loop_state import (
    at_last_batch,
    batch_index,
    batches_done_in_epoch,
    epoch_is_ending,
    evaluation_loaders,
    loader_epoch,
    loaders_in_use,
    measure_epoch,
    recount_batches,
    set_epoch,
)
from lightning_byoc.compat.loops import install_loops
from lightning_byoc.compat.metrics import (
    batch_value,
    calling_before_loggers,
    exchanging_complete_state,
    redirect_logging,
    restore_metric,
)
from lightning_byoc.compat.pytorch import fix_gradient_buckets, is_view, release_ddp
from lightning_byoc.compat.trainer import (
    BEFORE_SETUP,
    callbacks_of,
    datamodule_of,
    ddp_options,
    is_tuning,
    leaving_signals_alone,
    replace_strategy,
    set_callbacks,
    set_rank,
    syncs_batch_norm,
    wrap_run,
)

pytestmark = pytest.mark.filterwarnings("ignore")


class Line(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.events = torch.nn.Parameter(torch.ones(1)), []

    def prepare_data(self):
        self.events.append("prepare_data")

    def setup(self, stage):
        self.events.append("setup")

    def training_step(self, batch):
        self.events.append(f"step {batch.item():g}")
        self.log("seen", batch.sum())
        return (self.weight * batch).sum()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.events.append("validate")
        self.log("score", 1.0)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.5)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def train_dataloader(self):
        return DataLoader([0.0, 1.0, 2.0])

    def val_dataloader(self):
        return DataLoader([0.0])


class Hooks:
    resume = None
    validates_at_max_steps = True

    def __init__(self, model):
        self.events = model.events

    def making_train_loader(self):
        return nullcontext()

    making_evaluation_loaders = making_train_loader

    def view_of(self, loader):
        return len(loader)

    undoes_hooks = True

    def before_loops_load(self):
        pass

    seek = before_loops_load

    def after_start_hooks(self):
        pass

    before_validation_steps = after_start_hooks

    def before_first_batch(self):
        self.events.append("begin")

    def after_batch(self, validation_is_next):
        self.events.append(f"after {validation_is_next}")

    def finish_resume(self):
        self.events.append("restore")
        self.resume = None


def trainer(*callbacks, **arguments):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "num_sanity_val_steps": 0,
        "callbacks": list(callbacks),
    }
    return Trainer(**quiet | defaults | arguments)


def test_the_rank_decides_what_rank_zero_only_runs():
    set_rank(1)
    skipped = rank_zero_only(lambda: "ran")()
    set_rank(0)
    assert (skipped, rank_zero_only(lambda: "ran")()) == (None, "ran")


def test_a_callback_that_joins_the_list_is_called():
    callbacks_of(made := trainer()).append(LambdaCallback(on_fit_end=lambda _, it: it.events.clear()))
    made.fit(model := Line())
    assert model.events == []


def test_the_named_barrier_comes_between_prepare_data_and_setup():
    model, strategy = Line(), SingleDeviceStrategy()
    strategy.barrier = model.events.append
    trainer(strategy=strategy).fit(model)
    assert model.events[:3] == ["prepare_data", BEFORE_SETUP, "setup"]


def test_a_replaced_strategy_keeps_the_plugins_and_options_and_leaves_sigterm_alone():
    made = trainer(
        strategy=DDPStrategy(static_graph=True), plugins=[precision := DoublePrecision()], num_nodes=3
    )
    assert ddp_options(made.strategy)["static_graph"] is True
    replace_strategy(made, strategy := DDPStrategy())
    assert made.strategy is strategy and made.precision_plugin is precision and made.num_nodes == 3

    handlers = []
    made = trainer(
        LambdaCallback(on_train_start=lambda *_: handlers.append(signal.getsignal(signal.SIGTERM)))
    )
    with leaving_signals_alone(made):
        made.fit(Line())
    assert handlers == [signal.getsignal(signal.SIGTERM)]


def test_sync_batchnorm_is_seen():
    assert [syncs_batch_norm(trainer(sync_batchnorm=it)) for it in (True, False)] == [True, False]


def test_the_loops_call_their_hooks_and_validate_where_max_steps_ends():
    model, made = Line(), trainer(max_steps=2)
    install_loops(made, Hooks(model))
    made.fit(model)
    assert model.events[2:] == ["begin", "step 0", "after False", "step 1", "after True", "validate"]


def test_a_checkpoint_after_an_epochs_last_batch_goes_on_with_its_validation(tmp_path):
    model, first = Line(), trainer()
    install_loops(first, hooks := Hooks(model))
    hooks.after_batch = lambda _: torch.save(dump_checkpoint(first), tmp_path / "last.ckpt")
    first.fit(model)

    model, second = Line(), trainer(max_epochs=2)
    install_loops(second, hooks := Hooks(model))
    hooks.resume = hooks
    wrap_run(second, lambda *_: nullcontext(tmp_path / "last.ckpt"))
    second.fit(model)
    assert model.events[2:7] == ["begin", "restore", "validate", "begin", "step 0"]
    assert model.weight.item() == 1 - 0.5 * 3 - 0.25 * 3

    restore_again(second, torch.load(tmp_path / "last.ckpt"))
    assert (model.weight.item(), second.optimizers[0].param_groups[0]["lr"]) == (1 - 0.5 * 3, 0.25)


def test_the_place_in_an_epoch_can_be_read_and_moved():
    places = []

    class Watcher(Callback):
        def on_train_batch_end(self, made, *_):
            places.append((batch_index(made), at_last_batch(made)))
            assert loaders_in_use(made, training=True) == [made.train_dataloader]
            recount_batches(made, max(2, batch_index(made) + 1))

        def on_validation_start(self, made, *_):
            places.append(epoch_is_ending(made))

    trainer(Watcher()).fit(Line())
    assert places == [(0, False), (2, True), True]


def test_a_loader_belongs_to_the_epoch_in_which_it_was_last_reloaded():
    set_epoch(made := trainer(reload_dataloaders_every_n_epochs=3), 7)
    assert (made.current_epoch, loader_epoch(made)) == (7, 6)


def test_logged_values_reach_the_sink_and_its_view_reaches_callbacks():
    class Sink(list):
        is_stock = False

        def log(self, name, value, **options):
            self.append((name, value.item(), options["on_step"]))

        def view(self, on_step):
            return {"callback": {"ours": torch.tensor(7.0)}, "log": {}, "pbar": {}}

        def clear(self):
            pass

    model, made, training, evaluation, due = Line(), trainer(log_every_n_steps=2), Sink(), Sink(), []
    model.val_dataloader = lambda: [DataLoader([0.0])] * 2
    redirect_logging(made, training, evaluation)
    with calling_before_loggers(made, due.append):
        made.fit(model)
    assert training == [("seen", 0, True), ("seen", 1, True), ("seen", 2, True)]
    assert evaluation == [("score/dataloader_idx_0", 1, False), ("score/dataloader_idx_1", 1, False)]
    assert due == [False, True, False] and made.callback_metrics == {"ours": 7}


def test_metric_states_can_be_merged_and_exchanged():
    parts = [MeanMetric(), MeanMetric()]
    parts[0].update(torch.tensor([1.0, 2.0]))
    parts[1](6.0)
    restore_metric(merged := MeanMetric(), [part.metric_state for part in parts])
    assert (merged.compute(), batch_value(parts[1])) == (3, 6)

    metric = CatMetric(distributed_available_fn=lambda: True)
    metric.update(1.0)
    other_rank = {"value": [torch.tensor(2.0), torch.tensor(3.0)]}
    with exchanging_complete_state(metric, lambda own: [own, other_rank]):
        assert metric.compute().tolist() == [1, 2, 3]


@contextmanager
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("fixed", [True, False])
def test_fixed_gradient_buckets_are_not_regrouped_after_the_first_step(fixed):
    with process_group():
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        if fixed:
            fix_gradient_buckets(model)
        model(torch.ones(2)).sum().backward()
        assert model.reducer._rebuild_buckets() is not fixed


def test_a_view_is_told_from_a_copy():
    assert is_view(torch.ones(2, 2).T) and not is_view(torch.ones(2, 2))


def test_a_new_list_of_callbacks_is_used_and_the_data_module_is_found():
    made, seen = trainer(LambdaCallback(on_fit_end=lambda *_: seen.append("old"))), []
    set_callbacks(made, [LambdaCallback(on_fit_end=lambda *_: seen.append("new"))])
    made.fit(Line(), datamodule=(data := LightningDataModule.from_datasets(torch.ones(1), torch.ones(1))))
    assert seen == ["new"] and datamodule_of(made) is data


def test_the_tuners_fit_is_told_from_a_real_one(tmp_path):
    seen = []
    watcher = LambdaCallback(setup=lambda it, *_, **__: seen.append(is_tuning(it)))
    made = trainer(watcher, default_root_dir=tmp_path)
    Tuner(made).lr_find(Line(), num_training=2, update_attr=False)
    made.fit(Line())
    assert seen == [True, False]


def test_an_epoch_is_measured_again_when_its_loader_grows():
    samples, counts = [0.0], []

    def grow(it, _):
        samples.append(1.0)
        measure_epoch(it)

    def count(it, *_):
        counts.append(batches_done_in_epoch(it))

    made = trainer(LambdaCallback(on_train_epoch_start=grow, on_train_batch_end=count), max_epochs=2)
    install_loops(made, Hooks(model := Line()))
    made.fit(model, DataLoader(samples))
    assert counts == [1, 2, 1, 2, 3] and batches_done_in_epoch(made) == 0


def test_the_loaders_of_an_evaluation_are_listed():
    loaders, seen = [DataLoader([0.0]), DataLoader([1.0])], []
    watcher = LambdaCallback(on_validation_start=lambda it, _: seen.extend(evaluation_loaders(it)))
    trainer(watcher).validate(Line(), loaders, verbose=False)
    assert seen == loaders


def test_user_code_is_shown_views_while_the_loops_read_the_loaders():
    install_loops(made := trainer(), Hooks(Line()))
    made.fit(model := Line())
    assert (made.train_dataloader, made.val_dataloaders) == (3, 1)
    assert model.events[2:] == ["step 0", "step 1", "step 2", "validate"]


def test_a_loader_is_built_again_with_another_sampler():
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    rebuilt = with_sampler(Doubling([1, 2, 3], batch_size=2), [2, 0])
    assert [batch.tolist() for batch in rebuilt] == [[6, 2]]


def test_pruning_makes_a_weight_share_its_memory_with_its_lottery_ticket():
    model, shared = Line(), []
    model.layer = torch.nn.Linear(4, 4)

    def look(it, _):
        shared.extend(weight.data_ptr() == copy.data_ptr() for weight, copy in lottery_tickets(it))

    pruning = ModelPruning("l1_unstructured", [(model.layer, "weight")], prune_on_train_epoch_end=True)
    trainer(pruning, LambdaCallback(on_train_epoch_start=look), max_epochs=2).fit(model)
    assert shared == [False, True]


@pytest.mark.parametrize("released", [True, False])
def test_a_released_wrapper_exchanges_no_more_gradients(released):
    def exchange(_, bucket):
        exchanges.append(bucket)
        (future := torch.futures.Future()).set_result(bucket.buffer())
        return future

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        model, exchanges = DistributedDataParallel(torch.nn.Linear(1, 1)), []
        model.register_comm_hook(None, exchange)
        loss = model(torch.ones(1))
        if released:
            release_ddp(model)
        loss.backward()
        assert bool(exchanges) != released
    finally:
        dist.destroy_process_group()
