"""Models that are built in shards, saved in shards and exported in pieces, against a stock Trainer."""

import re
import runpy
import shutil

import lightning as L
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_byoc import load_model
from lightning_byoc.checkpoints.file_names import checkpoints_in, shard_name
from support import RECIPES, REPOSITORY
from support.jobs import assert_same_result, script

pytestmark = pytest.mark.slow
FSDP = {"strategy": "fsdp"}
TWO_WAY = {"strategy": "tensor-parallel", "tensor-parallel-size": 2}
CLIPPED = {"trainer.gradient-clip-val": 0.3, "trainer.accumulate-grad-batches": 2}


def large(model, batch_size, **more):
    recipe = {"recipe": RECIPES / "large_models.py", "model-class": model, "monitor": "train_loss"}
    return recipe | {"batch-size": batch_size, "epochs": 2} | more


def stock(model, epochs=2, shuffles=False, **arguments):
    """The same model in one process with no container, at a batch size of 8."""
    classes = runpy.run_path(RECIPES / "large_models.py")
    torch.manual_seed(0)
    module = classes[model]()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=epochs, num_sanity_val_steps=0, **quiet, **arguments)
    data = classes["Data"](8)
    if shuffles:  # as the sampler does that Lightning gives to a script for several devices
        samples = data.train_dataloader().dataset
        data.train_dataloader = lambda: DataLoader(samples, 8, sampler=DistributedSampler(samples, 1, 0))
    trainer.fit(module, data)
    return module


def assert_weights_match(done, model, tolerance=1e-5):
    assert done.weights.keys() == model.state_dict().keys()
    for name, expected in model.state_dict().items():
        np.testing.assert_allclose(done.weights[name], expected, atol=tolerance, rtol=0, err_msg=name)


def test_fsdp_trains_a_llama_with_tied_embeddings_adapters_and_activation_checkpointing(job):
    pytest.importorskip("transformers")
    done = job(large("LlamaWithAdapters", 4) | FSDP, 2).succeed()
    assert_weights_match(done, stock("LlamaWithAdapters"))


def test_fsdp_shards_weights_that_belong_to_no_single_child(job):
    done = job(large("TiedAcrossChildren", 4) | FSDP | CLIPPED, 2).succeed()
    expected = stock("TiedAcrossChildren", gradient_clip_val=0.3, accumulate_grad_batches=2)
    assert_weights_match(done, expected)
    answer = float((done.data_dir / "answer.txt").read_text())
    assert answer == pytest.approx(expected(torch.arange(5)[None]).sum().item(), abs=0.02)


def test_fsdp_with_mixed_precision_and_accumulation_matches_ddp(job):
    mixed = large("TiedAcrossChildren", 4, precision="bf16-mixed") | CLIPPED | {"max-steps": 1}
    sharded, replicated = job(mixed | FSDP, 2).succeed(), job(mixed, 2).succeed()
    for name, expected in replicated.weights.items():
        np.testing.assert_allclose(sharded.weights[name], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("strategy", "batch_size"), [("fsdp", 4), ("pipeline", 8)])
def test_a_model_from_configure_model_is_never_complete_and_starts_as_it_would(job, strategy, batch_size):
    done = job(large("Paged", batch_size, strategy=strategy, epochs=1), 2).succeed()
    resident = [int(size) for size in re.findall(r"resident=(\d+)", done.log)]
    assert len(resident) == 2 and max(resident) < 40e6
    assert_weights_match(done, stock("Paged", epochs=1))


def test_a_configure_model_that_differs_between_ranks_is_refused(job):
    assert "must build the same weights" in job(large("SeededByRank", 4) | FSDP, 2).fail()


@pytest.mark.parametrize("shards_replicas", [False, True])
def test_tensor_parallel_replicas_train_one_model_and_resume_under_ddp(job, shards_replicas):
    own = large("TensorParallel", 4, **{"shards-replicas": shards_replicas}) | CLIPPED
    first = job(own | TWO_WAY | {"epochs": 1}, 4).succeed()
    second = first.restarted(job, hyperparameters=own | TWO_WAY).succeed()
    assert_weights_match(second, stock("TensorParallel", gradient_clip_val=0.3, accumulate_grad_batches=2))
    third = second.restarted(job, hyperparameters=own | {"epochs": 3, "batch-size": 8}, hosts=1).succeed()
    assert_weights_match(third, stock("TensorParallel", 3, gradient_clip_val=0.3, accumulate_grad_batches=2))
    assert [row["samples"] for row in second.metrics[:2]] == [21, 21]


def test_a_script_with_model_parallel_strategy_runs_and_its_model_loads_on_one_device(job):
    done = job(script("large_models.py") | {"sagemaker_submit_directory": RECIPES}, 2).succeed()
    expected, tokens = stock("TensorParallel", shuffles=True), torch.arange(5)[None]
    assert_weights_match(done, expected)
    torch.testing.assert_close(load_model(done.model_dir)(tokens), expected(tokens), atol=1e-4, rtol=0)


@pytest.mark.parametrize("damage", ["missing", "torn"])
def test_a_set_with_a_bad_shard_is_skipped_and_the_previous_one_is_used(job, damage):
    done = job(large("TiedAcrossChildren", 4, **{"checkpoint-every-steps": 2}) | FSDP, 2).succeed()
    assert {file.suffix for file in done.hosts[1].checkpoints.iterdir()} == {".shard-1"}
    again = done.restarted(job)
    newest, previous, _ = checkpoints_in(again.hosts[0].checkpoints)
    for host in again.hosts:
        shard = host.checkpoints / shard_name(newest.name, 1)
        shard.unlink() if damage == "missing" else shard.write_bytes(shard.read_bytes()[:-500])
    # What one host lacks, another sends it.
    (again.hosts[1].checkpoints / shard_name(previous.name, 1)).write_bytes(b"torn")
    assert f"Warning: {shard.name} is {damage}" in again.succeed().log and f"in {previous.name}" in again.log
    assert_same_result(again, done)


def test_a_set_loads_on_another_number_of_hosts(job):
    first = job(large("TiedAcrossChildren", 2, epochs=1) | FSDP, 4).succeed()
    second = first.restarted(job, hyperparameters=large("TiedAcrossChildren", 4) | FSDP, hosts=2)
    shutil.rmtree(second.hosts[1].checkpoints)
    assert_weights_match(second.succeed(), stock("TiedAcrossChildren"))


def test_the_language_model_example_learns_and_reports_the_losses_that_plain_torch_gives(job, tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["<end>", "[UNK]", *"abcdefgh"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocabulary, eos_token="<end>").save_pretrained(tmp_path / "tiny")
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, tie_word_embeddings=True, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "tiny")
    (tmp_path / "texts").mkdir()
    (tmp_path / "texts/a.txt").write_text("a b c d e f g h " * 40)
    folder = REPOSITORY / "examples/language_model"
    command = f"train.py --pretrained {tmp_path / 'tiny'} --length 8 --learning-rate 0.01 --recompute"
    done = job(script(command) | {"sagemaker_submit_directory": folder}, 2, {"data": tmp_path / "texts"})
    before, after = done.succeed().metrics
    example = runpy.run_path(folder / "train.py")
    data = example["Texts"](tmp_path / "texts", tmp_path / "tiny", 8, 4)
    data.setup("fit")
    untrained = example["LanguageModel"](tmp_path / "tiny", 0, False)
    untrained.configure_model()
    assert before["val_loss"] == pytest.approx(untrained.loss(data.validation).item(), abs=1e-5)
    assert after["val_loss"] == pytest.approx(
        load_model(done.model_dir).loss(data.validation).item(), abs=1e-5
    )
    assert after["val_loss"] < 0.9 * before["val_loss"]
