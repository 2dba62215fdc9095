"""The direction of `monitor` is found or asked for, and never assumed."""

import pytest

from lightning_byoc.sagemaker.metric_names import mode_by_name
from support import RECIPES

MONITORED = {"recipe": RECIPES / "monitored.py", "epochs": 3}
NAMES = {
    "max": "val_acc val/Accuracy valAcc val_acc5 val/mAP@50 val_mIoU val_f1 valF1Score val_roc_auc val_r2",
    "min": "val_loss val/dice_loss loss_acc top1_error val_RMSE val_wer perplexity valLoss",
    None: "score val_metric neg_loss val_capacity trace",
}


def test_well_known_names():
    for mode, names in NAMES.items():
        assert {name: mode_by_name(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("monitor", "best_step", "line"),
    [
        ("val_acc", 2, "max for 'val_acc', by its name"),
        ("watched", 2, "max for 'watched', by the callback EarlyStopping"),
        ("recall_deficit", 3, "min for 'recall_deficit', by the metric MeanAbsoluteError"),
    ],
)
def test_the_best_model_is_exported_and_the_log_gives_the_direction(job, monitor, best_step, line):
    done = job(MONITORED | {"monitor": monitor}).succeed()
    assert done.config["best_step"] == best_step and line in done.log


@pytest.mark.slow
def test_a_metrics_direction_drives_early_stopping_also_after_a_restart(job):
    asked = MONITORED | {"monitor": "quality", "early-stopping-patience": 1}
    first = job(asked | {"epochs": 1}).succeed()
    done = first.restarted(job, hyperparameters=asked | {"epochs": 4}).succeed()
    assert (done.config["best_step"], done.config["step"]) == (2, 3)


@pytest.mark.slow
def test_with_nothing_to_go_by_the_job_asks_before_its_first_step(job):
    made = job(MONITORED | {"monitor": "score"})
    assert "Set monitor-mode to min or max" in made.fail() and "epoch=1" not in made.log
