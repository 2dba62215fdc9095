"""The text classifier, from training to its endpoint, with a tiny random encoder and no network."""

import json
import shutil

import pytest

from lightning_byoc import load_model
from support.jobs import Job, assert_same_result
from support.server import serving
from support.texts import LABELS, make_encoder, reviews, write_csv

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("text")]
LEARN = {"recipe": "text-classifier", "learning-rate": 0.007, "epochs": 6, "batch-size": 8, "max-length": 16}
LEARN |= {"early-stopping-patience": 6}


@pytest.fixture(scope="module")
def channels(tmp_path_factory):
    """Each host's shard lacks a class, and only one has test files."""
    folder = tmp_path_factory.mktemp("texts")
    shards = [
        write_csv(folder / "0/part.csv", reviews(150, LABELS[:2])),
        write_csv(folder / "1/part.csv", reviews(110, LABELS[1:])),
    ]
    write_csv(folder / "1/test.csv", reviews(21, seed=1))
    return {"train": shards, "pretrained": make_encoder(folder / "encoder/nested").parent}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, channels):
    return Job(tmp_path_factory.mktemp("job"), LEARN, 2, channels).succeed()


def test_shards_that_lack_a_class_train_one_classifier_that_loads_offline(trained, tmp_path):
    assert trained.metrics[-1]["test_accuracy"] == 1 == trained.config["best_score"]
    model = load_model(shutil.copytree(trained.model_dir, tmp_path / "model"), pretrained_dir=None)
    assert model.classes == LABELS
    assert model(["the film was great", "awful"]).argmax(1).tolist() == [2, 0]


def test_it_resumes_exactly(job, trained, channels):
    first = job(LEARN | {"checkpoint-every-steps": 5}, 2, channels).start()
    first.wait_for("epoch=1")
    first.kill()
    first.wait()
    second = first.restarted(job).succeed()
    assert "Resuming from step" in second.log and "epoch=6" not in first.log
    assert second.metrics == trained.metrics
    assert all((second.weights[name] == weights).all() for name, weights in trained.weights.items())


def test_fsdp_trains_it_too(job, channels):
    done = job(LEARN | {"strategy": "fsdp"}, 2, channels).succeed()
    assert done.metrics[-1]["test_accuracy"] == 1
    assert load_model(done.model_dir)(["fine"]).argmax().item() == 1


def test_a_data_host_changes_nothing_and_pretrained_can_name_a_channel(job, channels):
    inputs = {"train": channels["train"][0], "tiny-bert": channels["pretrained"]}
    hyperparameters = LEARN | {"epochs": 1, "pretrained": "tiny-bert"}
    fed = job(hyperparameters | {"data-group": "data"}, ["data", "gpu"], inputs).succeed()
    assert_same_result(fed, job(hyperparameters, 1, inputs).succeed())


def test_task_test_repeats_the_score_and_refuses_a_new_label(job, trained, channels, tmp_path):
    inputs = {"model": trained.model_dir, "test": channels["train"][1]}
    assert job({"task": "test"}, 1, inputs).succeed().metrics == [
        pytest.approx(trained.metrics[-1], abs=1e-6)
    ]
    inputs["test"] = write_csv(tmp_path / "odd/a.csv", [("fine", "fine"), ("so so", "middling")])
    assert "a.csv, line 3) is not one of the training data's" in job({"task": "test"}, 1, inputs).fail()


def test_served_answers_equal_the_predictions(job, trained, tmp_path):
    texts = [text for text, _ in reviews(300, seed=2)]
    folder = write_csv(tmp_path / "new/a.csv", zip(texts), ["text"])
    lines = job({"task": "predict"}, 2, {"model": trained.model_dir, "predict": folder}).succeed().predictions
    lines.sort(key=lambda line: line["index"])
    assert [(line["source"], line["index"]) for line in lines] == [("a.csv", n) for n in range(300)]
    assert [line["label"] for line in lines] == [text.split()[-1] for text in texts]
    expected = [
        {"label": line["label"], "probabilities": pytest.approx(line["probabilities"], abs=1e-5)}
        for line in lines
    ]
    with serving(trained.model_dir) as endpoint:
        assert endpoint.predict(texts) == endpoint.predict([{"text": text} for text in texts]) == expected
        assert (
            endpoint.predict("\n".join(map(json.dumps, texts)).encode(), "application/jsonlines") == expected
        )
        assert endpoint.predict("\n".join(texts).encode(), "text/csv") == expected
        assert endpoint.predict(f"id,Text\n1,{texts[0]}".encode(), "text/csv; charset=utf-8") == expected[:1]
        assert endpoint.invoke(texts[:1], "application/json", "text/csv")[1].startswith(b"awful,0.9")
        assert len(endpoint.predict(["", "\ud83d half an emoji", "word " * 9999])) == 3
        for body, words in [([7], "instance 0 is neither a text"), ([{"body": "a"}], "under 'text'")]:
            status, answer = endpoint.invoke(body)
            assert status == 400 and words in json.loads(answer)["error"]


def test_an_encoder_that_cannot_be_fetched_is_named(job, channels):
    reason = job(LEARN | {"pretrained": "nobody/nothing"}, 1, {"train": channels["train"][0]}).fail()
    assert "pretrained is 'nobody/nothing', which is no channel or folder here" in reason
