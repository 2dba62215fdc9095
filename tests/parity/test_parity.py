"""The same model, data and seed give the same result under a stock Trainer and under the container."""

import importlib
import os
import re
import sys

import lightning as L
import pytest
import torch
from lightning.fabric.utilities.spike import TrainingSpikeException
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.tuner import Tuner

from lightning_byoc import load_model
from lightning_byoc.checkpoints.file_names import checkpoints_in
from support import RECIPES, REPOSITORY

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
sys.path.append(str(RECIPES))
parity = importlib.import_module("parity")

REFUSED = {"BatchSizeFinder": "Batch size finder is not supported"}
# These change no weight, so they share their jobs. A Trainer takes only one progress bar.
PASSIVE = {
    "ProgressBar": "ProgressBar DeviceStatsMonitor Checkpoint Timer",
    "RichProgressBar": "RichProgressBar RichModelSummary ThroughputMonitor BasePredictionWriter",
    "TQDMProgressBar": "TQDMProgressBar ModelSummary LearningRateMonitor OnExceptionCheckpoint",
}
ACTIVE = [name for name in parity.CALLBACKS if name not in {*REFUSED, *" ".join(PASSIVE.values()).split()}]
CASES = {
    **{name: {"callback": names} for name, names in PASSIVE.items()},
    **{name: {"callback": name} for name in ACTIVE},
    **{f"scheduler-{name}": {"scheduler": name} for name in parity.SCHEDULERS},
    # Batch statistics depend on the batch, so two ranks differ from one under stock DDP too.
    "swa-batch-norm": {
        "callback": "StochasticWeightAveraging",
        "model": "Normalised",
        "samples": 42,
        "ranks": 1,
    },
    "manual-two-optimizers": {"model": "TwoOptimizers"},
    "closure": {"model": "LineSearch", "precision": "64-true"},
    "manual-closure": {"model": "ManualClosure", "precision": "64-true"},
    "accumulate-and-clip": {"trainer": {"accumulate_grad_batches": 4, "gradient_clip_val": 0.3}},
    "clip-by-value": {"trainer": {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}},
    "unfreezes-itself": {"model": "UnfreezesItself"},
    "plain-attributes": {"model": "KeepsAttributes", "samples": 42},
    "training-loaders": {"model": "TakesPairs", "data": "TwoTrainingLoaders"},
    "shortest-loader": {"model": "TakesPairs", "data": "ShortestLoaderDecides"},
    "validation-loaders": {"data": "TwoValidationLoaders"},
    "batch-sampler": {"data": "ListedBatches"},
    "none-batch": {"data": "SkipsABatch"},
    "dataloader-iter": {"model": "TakesIterator"},
    "persistent-workers": {"data": "PersistentWorkers"},
    "time-major": {"model": "TimeMajor", "data": "TimeMajorStream"},
    "text": {"model": "ReadsText", "data": "TextStream"},
    "bf16-mixed": {"precision": "bf16-mixed", "tolerance": 0.03},
    "sanity-validation": {"trainer": {"num_sanity_val_steps": 2}},
    "mid-epoch-validation": {"trainer": {"val_check_interval": 2}},
    "plugin": {"plugin": True},
    "tuner": {"tuner": True},
}
# Each rank of a finder judges by its own loss, under stock DDP too.
CASES["LearningRateFinder"]["ranks"] = CASES["tuner"]["ranks"] = 1
# A restart wraps the model and starts the loader workers anew, which could hide a fault in these.
ALSO_UNINTERRUPTED = {
    "unfreezes-itself",
    "BackboneFinetuning",
    "persistent-workers",
    "StochasticWeightAveraging",
}
# The image has another torch and the same Lightning.
DEPENDS_ON_TORCH = re.compile(
    r"scheduler-.*|ModelPruning.*|Callback-parametrize|.*Averaging|swa-batch-norm|.*Finetuning|unfreezes-itself"
    r"|.*closure|manual-two-optimizers|accumulate-and-clip|bf16-mixed|plain-attributes|persistent-workers"
    r"|batch-sampler"
)


def model_arguments(case):
    return {key: case[key] for key in ("callback", "scheduler") if key in case}


def stock(case, folder):
    """What a stock Trainer records, and the Trainer."""
    torch.manual_seed(0)
    model_class = getattr(parity, case.get("model", "Model"))
    model = model_class(**model_arguments(case), width=6)
    data = getattr(parity, case.get("data", "Data"))(samples=case.get("samples", 41))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    options = {"num_sanity_val_steps": 0, "log_every_n_steps": 2, "enable_model_summary": False}
    options |= {"plugins": [DoublePrecision()]} if "plugin" in case else {"precision": case.get("precision")}
    options |= quiet | case.get("trainer", {})
    trainer = L.Trainer(accelerator="cpu", max_epochs=4, default_root_dir=folder, **options)
    if "tuner" in case:
        Tuner(trainer).lr_find(model, datamodule=data, min_lr=1e-3, max_lr=0.1, num_training=20)
    trainer.callbacks.insert(0, SavesAtTheEnd(folder / "stock.ckpt"))
    trainer.fit(model, datamodule=data)
    return torch.load(folder / "record.pt"), trainer


class SavesAtTheEnd(L.Callback):
    def __init__(self, file):
        self.file = file

    def on_train_end(self, trainer, model):
        trainer.save_checkpoint(self.file)


def entry_point(case, folder):
    """Plugins and the Tuner need the Trainer itself, so these cases edit train.py."""
    code = (REPOSITORY / "train.py").read_text()
    if "plugin" in case:
        code = code.replace(
            "**trainer_options(recipe, worker),",
            "**trainer_options(recipe, worker) | {'precision': None}, plugins=[plugins.DoublePrecision()],",
        )
    elif "tuner" in case:
        search = (
            "tuner.Tuner(trainer).lr_find(model, datamodule=data, min_lr=1e-3, max_lr=0.1, num_training=20)"
        )
        code = code.replace("trainer.fit(model,", f"{search}; trainer.fit(model,")
    else:
        return {}
    (folder / "code").mkdir(exist_ok=True)
    imports = "    import torch\n    from lightning.pytorch import plugins, tuner\n"
    (folder / "code/train.py").write_text(code.replace("    import torch\n", imports))
    return {"sagemaker_program": "train.py", "sagemaker_submit_directory": folder / "code"}


def hyperparameters(case, ranks, folder):
    return {
        "recipe": RECIPES / "parity.py",
        "model-class": case.get("model", "Model"),
        "data-class": case.get("data", "Data"),
        "epochs": 4,
        "batch-size": 8 // ranks,
        "samples": case.get("samples", 41),
        "precision": case.get("precision", "32-true"),
        "trainer.log-every-n-steps": 2,
        **model_arguments(case),
        **{f"trainer.{name}": value for name, value in case.get("trainer", {}).items()},
        **entry_point(case, folder),
    }


def assert_matches(done, expected, model_class, folder, tolerance):
    close = {"atol": tolerance, "rtol": tolerance}
    got = torch.load(done.data_dir / "record.pt")
    assert (got["step"], got["hooks"]) == (expected["step"], expected["hooks"])
    torch.testing.assert_close(got["weights"], expected["weights"], **close)
    torch.testing.assert_close(got["metrics"], expected["metrics"], **close)
    points, stocks = (sorted(it["points"], key=lambda point: point[:2]) for it in (got, expected))
    assert [point[:2] for point in points] == [point[:2] for point in stocks]
    torch.testing.assert_close([it[2] for it in points], [it[2] for it in stocks], **close)

    files = (checkpoints_in(done.hosts[0].checkpoints)[0], folder / "stock.ckpt")
    ours, theirs = (
        model_class.load_from_checkpoint(it, strict=False, weights_only=it is files[0]) for it in files
    )
    assert ours.hparams == theirs.hparams
    for name in torch.load(files[1], weights_only=False)["state_dict"].keys() & theirs.state_dict().keys():
        torch.testing.assert_close(ours.state_dict()[name], theirs.state_dict()[name], **close)

    # The test data is the validation data, so the exported model must repeat the score that chose it.
    features, targets = parity.points(13, 500).tensors
    exported = load_model(done.model_dir)
    loss = torch.nn.functional.mse_loss(exported(features.to(exported.dtype)), targets).item()
    assert loss == pytest.approx(done.metrics[-1]["test_loss"], abs=tolerance)
    if done.config["best_score"] is None:
        torch.testing.assert_close(exported.state_dict(), expected["weights"], **close)
    else:
        assert loss == pytest.approx(done.config["best_score"], abs=tolerance)
    assert not done.warnings


@pytest.mark.parametrize(
    "name",
    [pytest.param(it, marks=pytest.mark.in_image) if DEPENDS_ON_TORCH.fullmatch(it) else it for it in CASES],
)
def test_one_rank_and_two_with_a_restart_match_a_stock_trainer(job, tmp_path, monkeypatch, name):
    case = CASES[name]
    if name.startswith("Rich"):
        pytest.importorskip("rich")
    monkeypatch.chdir(tmp_path)
    expected, trainer = stock(case, tmp_path)
    model_class = type(trainer.lightning_module)
    most, tolerance = case.get("ranks", 2), case.get("tolerance", 1e-5)
    if "BYOC_TEST_ONLY_RESTARTS" not in os.environ:
        for ranks in (1, 2) if name in ALSO_UNINTERRUPTED else (1,):
            done = job(hyperparameters(case, ranks, tmp_path), ranks).succeed()
            assert_matches(done, expected, model_class, tmp_path, tolerance)
    # Past the middle, so that a second epoch's changes lie before the restart.
    resumed = killed(job, hyperparameters(case, most, tmp_path), most, expected["step"] * 5 // 8).succeed()
    assert "Resuming from step" in resumed.log
    assert_matches(resumed, expected, model_class, tmp_path, tolerance)
    for monitor, prefix in [("DeviceStatsMonitor", "DeviceStatsMonitor"), ("ThroughputMonitor", "train/")]:
        if monitor in case.get("callback", ""):
            assert any(logged.startswith(prefix) for _, logged, _ in expected["points"])
    if name == "Timer-expires":
        assert expected["step"] == 20


def killed(job, asked, hosts, step):
    """The attempt that follows one which was killed at this step."""
    first = job(asked | {"checkpoint-every-steps": 1}, hosts, variables={"DIE_AT": str(step)})
    assert "SIGKILL" in first.fail()
    return first.restarted(job)


def test_a_prediction_writer_gets_what_it_gets_from_a_stock_trainer(job, tmp_path):
    case = {"callback": "BasePredictionWriter"}
    _, trainer = stock(case, tmp_path)
    trainer.predict(trainer.lightning_module, datamodule=parity.Data())
    # The last weights, which the stock Trainer predicts with.
    trained = job(hyperparameters(case, 1, tmp_path) | {"monitor": ""}).succeed()
    done = job({"task": "predict"}, channels={"model": trained.model_dir}).succeed()
    for name in ("predictions-0.pt", "predictions-1.pt"):
        torch.testing.assert_close(torch.load(done.data_dir / name), torch.load(tmp_path / name))


def test_an_exception_leaves_the_checkpoint_that_it_leaves_under_a_stock_trainer(job, tmp_path, monkeypatch):
    case = {"callback": "OnExceptionCheckpoint", "model": "Raises"}
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="a bad batch"):
        stock(case, tmp_path)
    failed = job(hyperparameters(case, 2, tmp_path), 2)
    assert "ValueError: a bad batch" in failed.fail()
    ours, theirs = (torch.load(it / "on_exception.ckpt") for it in (failed.hosts[0].root, tmp_path))
    assert ours["global_step"] == theirs["global_step"] == 9
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"])


def test_a_spike_in_the_first_step_after_a_restart_is_detected(job, tmp_path, monkeypatch):
    case = {"callback": "SpikeDetection", "model": "Spikes"}
    monkeypatch.chdir(tmp_path)
    with pytest.raises(TrainingSpikeException) as detected:
        stock(case, tmp_path)
    resumed = killed(job, hyperparameters(case, 2, tmp_path), 2, step=15)
    assert f"TrainingSpikeException: {detected.value}" in resumed.fail()
    assert (resumed.hosts[0].root / "spikes.json").read_text() == (tmp_path / "spikes.json").read_text()


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_work_is_refused_by_name_before_the_first_step(job, tmp_path, name):
    refused = job(hyperparameters({"callback": name}, 1, tmp_path))
    assert REFUSED[name] in refused.fail() and not any(refused.hosts[0].checkpoints.iterdir())


def test_every_public_callback_is_covered():
    assert set(L.pytorch.callbacks.__all__) <= parity.CALLBACKS.keys()
