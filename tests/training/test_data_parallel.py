"""However many ranks there are, they train what one process would, and count each sample once."""

import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_byoc.data.shard_plan import ShardPlan
from lightning_byoc.runtime.seeds import drop_spare_normal, seed_all, seeded
from support import PROBE
from support.jobs import assert_close, assert_same_result, case, fault, listing


def samples_of(job, split, epoch=None):
    return sorted(sample for at, _, _, sample in job.seen(split) if epoch in (None, at))


@pytest.mark.parametrize("samples", [48, 49, 59])
def test_two_hosts_at_batch_8_match_one_at_16(job, samples):
    common = {"recipe": PROBE, "epochs": 3, "samples": samples}
    one = job(common | {"batch-size": 16}).succeed()
    two = job(common | {"batch-size": 8}, hosts=2).succeed()
    assert_close(two, one)
    for epoch in range(3):
        assert samples_of(two, "train", epoch) == list(range(samples))
    orders = [[(step % 4, sample) for at, step, _, sample in one.seen("train") if at == n] for n in (0, 1)]
    assert orders[0] != orders[1]


def test_metrics_count_each_sample_once_even_when_a_rank_has_none(job):
    common = {"recipe": PROBE, "epochs": 1}
    one = job(common | {"batch-size": 16}).succeed()
    four = job(common | {"batch-size": 4, "processes-per-host": 2}, hosts=2).succeed()
    assert_close(four, one)
    assert samples_of(four, "validation") == list(range(23))
    assert samples_of(four, "test") == [0, 1, 2]
    epoch, test = four.metrics
    assert (epoch["train/sample"], epoch["val/sample"], test["test/sample"]) == (24.5, 11, 1)


def test_loader_workers_do_not_change_the_batches_but_the_seed_does(job):
    common = {"recipe": PROBE, "epochs": 2, "noise": 0.1, "dropout": 0.2}
    inline, workers, reseeded = (
        job(common | change).succeed() for change in ({}, {"num-workers": 2}, {"seed": 1})
    )
    assert inline.metrics == workers.metrics != reseeded.metrics


def test_loading_a_batch_leaves_the_models_generators_alone():
    def draws(load):
        seed_all(1)
        for _ in range(3):
            load()
            drop_spare_normal()
            yield torch.rand(()).item(), np.random.randn(), random.gauss(0, 1)

    def load():
        with seeded(2):
            loaded.add((torch.rand(()).item(), np.random.randn(), random.gauss(0, 1)))

    loaded = set()
    assert list(draws(load)) == list(draws(lambda: None)) and len(loaded) == 1


def test_uneven_shards_drop_no_sample_and_stay_on_their_host(job, tmp_path):
    channels = {
        "train": listing(tmp_path / "train", range(10), range(10, 31)),
        "validation": listing(tmp_path / "validation", range(20), range(20, 23)),
        "test": listing(tmp_path / "test", None, range(7)),
    }
    hyperparameters = {"recipe": PROBE, "epochs": 2, "batch-size": 2, "processes-per-host": 2}
    done = job(hyperparameters, hosts=2, channels=channels).succeed()
    for epoch in range(2):
        assert samples_of(done, "train", epoch) == list(range(31))
    assert all((sample >= 10) == (rank >= 2) for _, _, rank, sample in done.seen("train"))
    assert "Shards are uneven, with samples from 10 on 127.0.0.1 to 21 on 127.0.0.2." in done.log
    assert (done.metrics[0]["val/sample"], done.metrics[-1]["test/sample"]) == (11, 3)


def test_uneven_shards_weigh_every_sample_alike(job, tmp_path):
    common = {"recipe": PROBE, "epochs": 3, "batch-size": 30}
    shards = {"train": listing(tmp_path / "train", range(4), range(4, 30))}
    assert_close(job(common, hosts=2, channels=shards).succeed(), job(common | {"samples": 30}).succeed())


def test_a_shard_with_no_files_fails_every_host(job, tmp_path):
    channels = {"train": listing(tmp_path / "train", range(9), range(9), None)}
    assert job({"recipe": PROBE}, hosts=3, channels=channels).fail() == (
        "127.0.0.3 has no samples: channel 'train' is ShardedByS3Key, and sharding gives each host "
        "whole files. Upload at least 3 files."
    )


def test_a_shard_whose_files_hold_nothing_fails_every_host(job, tmp_path):
    channels = {"train": listing(tmp_path / "train", range(9), [])}
    assert "127.0.0.2" in job({"recipe": PROBE}, hosts=2, channels=channels).fail().splitlines()[0]


def test_replicated_data_that_differs_between_hosts_is_refused(job, tmp_path):
    made = job({"recipe": PROBE}, hosts=2, channels={"train": listing(tmp_path / "t", range(9), range(8))})
    for host in made.hosts:
        host.write_config("inputdataconfig", {"train": {"TrainingInputMode": "FastFile"}})
    assert "127.0.0.2 (rank 1) has 8 train samples, but 127.0.0.1 (rank 0) has 9" in made.fail()


@given(
    st.lists(st.integers(0, 70), min_size=1, max_size=4),
    st.integers(1, 4),
    st.integers(1, 9),
    st.integers(1, 2),
)
def test_a_schedule_hands_out_every_position_once(sizes, ranks_per_shard, batch_size, smallest):
    schedule = ShardPlan(tuple(sizes), ranks_per_shard, batch_size, smallest_batch=min(smallest, batch_size))
    taken = [[] for _ in sizes]
    for step in range(schedule.steps_from(0)):
        position = step * schedule.stride
        spans = [schedule.span(rank, position) for rank in range(len(sizes) * ranks_per_shard)]
        assert 0 < sum(map(len, spans)) == schedule.samples_at(position)
        for rank, span in enumerate(spans):
            assert len(span) <= batch_size
            taken[rank // ranks_per_shard] += span
    assert taken == [list(range(size)) for size in sizes]


@pytest.mark.parametrize("batch_size", [4, 11])
def test_all_gather_takes_uneven_ranks(job, batch_size):
    assert job(case("Gallery", epochs=1, batch_size=batch_size), 2).succeed().metrics[0]["gallery"] == 23


def test_a_sampler_whose_length_varies_gives_every_sample_once_in_each_epoch(job):
    hyperparameters = case("Plain", "PackedData", epochs=4, checkpoint_every_steps=1)
    done = job(hyperparameters, 2).succeed()
    assert sorted((epoch, sample) for epoch, _, _, sample in done.seen("train")) == [
        (epoch, sample) for epoch in range(4) for sample in range(50)
    ]
    assert all("val_loss" in row for row in done.metrics[:-1])
    stopped = job(hyperparameters, 2, variables=fault("die", step=13)).interrupt()
    assert_same_result(stopped.restarted(job).succeed(), done)


def test_a_host_that_lacks_a_class_folder_is_named(job, tmp_path):
    for file in ("0/ant/1.txt", "0/bee/2.txt", "1/bee/3.txt"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("1")
    reason = job(case("Plain", "ClassFolders"), 2, {"train": [tmp_path / "0", tmp_path / "1"]}).fail()
    assert "127.0.0.2 has no train samples of the class 'ant'" in reason


def test_max_steps_alone_is_not_capped_by_the_default_epochs(job):
    assert job({"recipe": PROBE, "max-steps": 50}).succeed().config["step"] == 50


@pytest.mark.parametrize("sharded", ["corpus", "eval"])
def test_a_channel_is_sharded_because_the_job_says_so_whatever_its_name(job, tmp_path, sharded):
    channels = {name: listing(tmp_path / name, range(20))[0] for name in ("corpus", "eval")}
    channels[sharded] = listing(tmp_path / "shards", range(10), range(10, 20))
    done = job(case("Plain", "OddlyNamedChannels", epochs=1), 2, channels).succeed()
    for split in ("train", "validation"):
        assert sorted(sample for *_, sample in done.seen(split)) == list(range(20))
