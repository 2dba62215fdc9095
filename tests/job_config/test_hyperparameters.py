"""Text from any SDK becomes the value that the recipe declared, and reaches whoever declared it."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_byoc.frontends.recipe import resolve_recipe
from lightning_byoc.launch.preflight import with_extensions
from lightning_byoc.sagemaker.cluster import Cluster
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.flags import hyperparameter_flags
from lightning_byoc.sagemaker.job import Channel, Job
from lightning_byoc.sagemaker.log_lines import captured, metric_line
from lightning_byoc.sagemaker.values import by_canonical_name, convert
from support import RECIPES

ENCODINGS = [
    str,
    json.dumps,
    lambda value: json.dumps(str(value)),
    lambda value: json.dumps(json.dumps(value)),
]


@pytest.mark.parametrize("encode", ENCODINGS)
@pytest.mark.parametrize(
    ("value", "declared"),
    [
        (64, int),
        (1e-5, float),
        (False, bool),
        (True, bool),
        ("007", str),
        ('it\'s $HOME; a "b"', str),
        (None, int | None),
        ([64, 32], list[int]),
        ({"a": {"b": None}}, dict),
    ],
)
def test_every_encoding_gives_the_same_value(encode, value, declared):
    converted = convert("key", encode(value), declared)
    assert converted == value and type(converted) is type(value)


@pytest.mark.parametrize(
    ("text", "declared"),
    [("maybe", bool), ("1.5", int), ("True", int), ("nan", float), ("", int), ("[1,", list[int])],
)
def test_an_ill_typed_value_is_refused_by_name(text, declared):
    with pytest.raises(JobError, match="hyperparameter 'key' cannot be"):
        convert("key", text, declared)


def test_flags_take_both_forms_and_negative_numbers():
    words = ["--a", "-1", "--b=x=y", "--on", "--c", "two words"]
    assert hyperparameter_flags(words) == {"a": "-1", "b": "x=y", "on": "true", "c": "two words"}
    with pytest.raises(JobError, match="given twice"):
        by_canonical_name({"batch-size": "8", "batch_size": "16"})


@given(st.floats(allow_nan=False, allow_infinity=False, width=32))
def test_the_regex_reads_back_every_finite_objective(loss):
    line = metric_line({"epoch": 1, "train_loss": loss, "other_train_loss": 5.0})
    assert captured(line) == {"Train Loss": pytest.approx(loss, rel=1e-6, abs=0)}


def bound(hyperparameters, source=RECIPES, channels=("train",)):
    folders = {name: Channel(Path("/in", name)) for name in channels}
    job = Job(Cluster(), source, source, folders, by_canonical_name(hyperparameters), source_dir=source)
    return resolve_recipe(with_extensions(job))


def test_keys_and_channels_go_to_the_classes_that_declare_them():
    binding = bound(
        {"recipe": "probe.py", "model.dropout": "1", "batch_size": "4", "trainer.gradient_clip_val": "0.5"},
        channels=("train", "test", "unused"),
    )
    assert binding.model_arguments == {"dropout": 1.0}
    assert binding.data_arguments == {
        "train_dir": Path("/in/train"),
        "test_dir": Path("/in/test"),
        "batch_size": 4,
    }
    assert binding.trainer_arguments == {"gradient_clip_val": 0.5}
    assert bound({"seed": "7"}).data_arguments == {"data_dir": Path("/in/train"), "seed": 7}


@pytest.mark.parametrize(
    ("hyperparameters", "words"),
    [
        ({"trainer.max_epochs": "3"}, "the container sets it. Use epochs instead"),
        ({"gradient-clip-val": "1"}, "Did you mean 'trainer.gradient-clip-val'"),
        ({"data.learning-rate": "1"}, "unknown hyperparameter 'data.learning-rate'"),
        ({"epochs": "0"}, "'epochs' cannot be '0'"),
        ({"recipe": "absent.py"}, "recipe 'absent.py' is not a file"),
        ({"recipe": "absent.module"}, "recipe 'absent.module' is not autoencoder"),
    ],
)
def test_mistakes_get_advice(hyperparameters, words):
    with pytest.raises(JobError, match=words):
        bound(hyperparameters)


def test_classes_are_found_chosen_or_refused(tmp_path):
    (tmp_path / "several.py").write_text(
        "from lightning import LightningDataModule, LightningModule\n"
        "DEFAULTS = {'epochs': 9, 'seed': 4}\n"
        "class A(LightningModule): ...\nclass B(A): ...\nclass Data(LightningDataModule): ...\n"
    )
    with pytest.raises(
        JobError, match=r"more than one LightningModule \(A, B\). Choose one with model-class"
    ):
        bound({"recipe": "several"}, tmp_path)
    binding = bound({"recipe": "several", "model-class": "B", "seed": "1"}, tmp_path)
    assert (binding.model_class.__name__, binding.settings.epochs, binding.settings.seed) == ("B", 9, 1)
    (tmp_path / "old.py").write_text(
        "import pytorch_lightning as pl\nclass A(pl.LightningModule): ...\n"
        "class B(pl.LightningDataModule): ...\n"
    )
    assert (
        bound({"recipe": "old.py"}, tmp_path).model_class.__base__.__module__
        == "lightning.pytorch.core.module"
    )
