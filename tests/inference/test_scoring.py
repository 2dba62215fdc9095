"""`task=test` and `task=predict`, on a model that an earlier job left."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from lightning_byoc import load_model
from lightning_byoc.inference.prediction.unbatch import as_json, unbatch
from lightning_byoc.recipes.digit_files import DigitFiles
from lightning_byoc.sagemaker.archives import files_under, pack
from lightning_byoc.sagemaker.failure import JobError
from support import PROBE, SAMPLE
from support.jobs import case, fault, listing

TEST_FILE, TRAIN_FILE = "t10k-images-idx3-ubyte.gz", "train-images-idx3-ubyte.gz"


@pytest.fixture
def probe(job):
    return job({"recipe": PROBE, "epochs": 1, "batch-size": 4, "batch-norm": True}).succeed()


def test_task_test_scores_an_archive_as_training_did(job, autoencoder, tmp_path):
    (tmp_path / "model/job/output").mkdir(parents=True)
    pack(files_under(autoencoder.model_dir), tmp_path / "model/job/output/model.tar.gz")
    done = job({"task": "test"}, 3, {"model": tmp_path / "model", "test": SAMPLE}).succeed()
    assert done.metrics == [pytest.approx(autoencoder.metrics[-1], rel=1e-5)]
    assert not any(done.model_dir.iterdir())


@pytest.mark.parametrize("sharded", [False, True])
def test_every_digit_is_predicted_once(job, autoencoder, tmp_path, sharded):
    shards = [tmp_path / name for name in "abc"]
    for shard, names in zip(shards, ([TRAIN_FILE], [], [TEST_FILE]), strict=True):
        shard.mkdir()
        for name in names:
            shutil.copy(SAMPLE / name, shard)
    channels = {"model": autoencoder.model_dir, "anything": shards if sharded else SAMPLE}
    lines = job({"task": "predict", "processes-per-host": 2}, 3, channels).succeed().predictions
    lines.sort(key=lambda line: (line["source"], line["index"]))
    digits = {TEST_FILE: DigitFiles(SAMPLE).read("test"), TRAIN_FILE: DigitFiles(SAMPLE).read("train")}
    assert [(line["source"], line["index"]) for line in lines] == [
        (name, index) for name in digits for index in range(len(digits[name]))
    ]
    model, pixels = load_model(autoencoder.model_dir), torch.from_numpy(np.concatenate(list(digits.values())))
    with torch.no_grad():
        pixels = pixels.flatten(1) / 255
        np.testing.assert_allclose([line["code"] for line in lines], model.encoder(pixels), atol=1e-4)
        errors = (model(pixels) - pixels).square().mean(1)
    np.testing.assert_allclose([line["error"] for line in lines], errors, atol=1e-6)


def test_a_users_recipe_gives_what_its_predict_step_returns(job, probe, tmp_path):
    channels = {"model": probe.model_dir, "test": listing(tmp_path / "new", range(9))[0]}
    done = job({"task": "predict"}, 2, channels).succeed()
    features = torch.sin(torch.arange(1.0, 5.0) * torch.arange(1, 10)[:, None])
    assert sorted(done.predictions, key=lambda line: line["index"]) == [
        {"source": "part.txt", "index": index, "prediction": pytest.approx(value, abs=1e-6)}
        for index, value in enumerate(load_model(probe.model_dir)(features).tolist())
    ]
    # The recorded batch size of 4 holds.
    assert "Rank 0 scored 5" in done.log and "Rank 1 scored 4" in done.log


def test_an_interrupted_prediction_leaves_no_file_that_looks_whole(job, probe):
    variables = fault("stop", "predict_batch_start")
    done = job({"task": "predict"}, 1, {"model": probe.model_dir}, variables).interrupt()
    assert [file.suffix for file in done.data_dir.glob("predictions*")] == [".partial"]


def test_what_cannot_be_scored_is_named(job, autoencoder, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    notes, model = listing(tmp_path / "notes", [1])[0], autoencoder.model_dir
    for task, channels, words in [
        ("predict", {"predict": SAMPLE}, "task=predict needs a channel named 'model'"),
        ("test", {"model": empty, "test": SAMPLE}, "holds no exported model"),
        (
            "predict",
            {"model": model, "a": SAMPLE, "b": SAMPLE},
            "cannot choose among the channels ['a', 'b']",
        ),
        ("predict", {"model": model, "predict": empty}, "channel 'predict' is empty"),
        ("predict", {"model": model, "predict": notes}, "found no records in channel 'predict'"),
        ("predict", {"model": [model], "predict": SAMPLE}, "every host needs all of it"),
    ]:
        assert words in job({"task": task}, 1, channels).fail()


def test_a_batchs_output_is_split_by_record():
    pair = [torch.tensor([1, 2]), torch.tensor([3, 4])]
    output = {"file": ("a", "b"), "deep": {"x": np.array([[0.5], [np.nan]])}, "version": 1}
    assert json.loads(as_json(unbatch(output, 2))) == [
        {"file": "a", "deep": {"x": [0.5]}, "version": 1},
        {"file": "b", "deep": {"x": [None]}, "version": 1},
    ]
    assert unbatch(torch.ones(1, 3).squeeze(), 1) == [[1, 1, 1]]
    # The type decides, even where the shapes would allow either reading.
    assert as_json(unbatch(pair, 2)) == b"[[1,2],[3,4]]"
    assert unbatch(tuple(pair), 2) == [[1, 3], [2, 4]]
    with pytest.raises(JobError, match="returned 3 values for a batch of 2 records"):
        unbatch({"class": torch.ones(3)}, 2)


def test_a_sharded_test_channel_scores_its_test_files_alone(job, autoencoder, tmp_path):
    for name in (TRAIN_FILE, TEST_FILE):
        (tmp_path / name[:3]).mkdir()
        shutil.copy(SAMPLE / name, tmp_path / name[:3])
    channels = {"model": autoencoder.model_dir, "test": [tmp_path / "tra", tmp_path / "t10"]}
    assert job({"task": "test"}, 2, channels).succeed().metrics == [
        pytest.approx(autoencoder.metrics[-1], rel=1e-5)
    ]


def test_a_model_is_tested_on_the_split_of_its_own_seed_and_loads_layers_from_setup(job):
    classes = {
        "recipe": PROBE.with_name("common_patterns.py"),
        "model-class": "LateLayers",
        "data-class": "RandomParts",
    }
    done = job(classes | {"seed": 7, "epochs": 1}).succeed()
    again = job({"task": "test"}, 1, {"model": done.model_dir}).succeed()
    assert again.metrics == done.metrics[-1:]
    np.testing.assert_equal(
        load_model(done.model_dir).net[0].bias.detach().numpy(), done.weights["net.0.bias"]
    )


def test_progress_lines_count_down_to_no_time_left(job):
    trained = job(case("ShowsProgress", epochs=1)).succeed()
    assert re.search(r"progress_step=7 running_loss=\S+ time_left=0:00:00", trained.log)
    for task in ("test", "predict"):
        done = job({"task": task, "batch-size": 1}, channels={"model": trained.model_dir}).succeed()
        assert "progress_batch=3 batches=3 time_left=0:00:00" in done.log


def test_a_mean_over_the_batch_is_predicted_for_each_record_alone(job):
    trained = job(case("BatchMean", epochs=1)).succeed()
    predictions = job({"task": "predict"}, 1, {"model": trained.model_dir}).succeed().predictions
    assert [it["prediction"] for it in predictions] == [0, 1, 2]
