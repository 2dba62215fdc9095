"""Each model in scripts/habits.py gives the stock result on two hosts, and across a restart."""

import json

import habits
import pytest
import torch

from support.jobs import script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def assert_stock_result(job, name):
    results = json.loads((job.data_dir / "results.json").read_text())
    torch.testing.assert_close(results, habits.run(name, 8), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "name",
    [
        "ReadsItsLoaders",
        "ChangesItsLoaders",
        "ChangesItsDataOnce",
        "ChangesDataThatWorkersHaveCopied",
        "SplitsItsOwnData",
        "HasItsOwnLoader",
    ],
)
def test_two_hosts_that_are_interrupted_give_the_stock_result(job, name):
    interrupted = job(script(f"habits.py {name} 4"), 2, variables={"STOP_AT": "6"}).interrupt()
    resumed = interrupted.restarted(job).succeed()
    assert_stock_result(resumed, name)
    assert "Resuming from step 6," in resumed.log
    assert not resumed.warnings


def test_what_hooks_set_on_the_data_holds_on_another_number_of_hosts(job):
    name = "ChangesItsDataOnAnyCluster"
    interrupted = job(script(f"habits.py {name} 8"), 2, variables={"STOP_AT": "6"}).interrupt()
    resumed = interrupted.restarted(job, hosts=1).succeed()
    assert_stock_result(resumed, name)
    assert "Resuming from step 6," in resumed.log
    assert not resumed.warnings


@pytest.mark.parametrize("name", ["Transform", "Scheduler", "Optimizer"])
def test_a_restart_brings_back_an_object_that_a_hook_has_put_in_place(job, name):
    stopped = job(script(f"habits.py ReplacesIts{name}Once 8"), variables={"STOP_AT": "6"}).interrupt()
    assert_stock_result(stopped.restarted(job).succeed(), f"ReplacesIts{name}Once")


@pytest.mark.parametrize("hosts", [1, 2])
def test_a_sampler_that_has_no_length_is_followed(job, hosts):
    assert_stock_result(
        job(script(f"habits.py SamplesForEver {8 // hosts}"), hosts).succeed(), "SamplesForEver"
    )


def test_a_sampler_for_another_number_of_ranks_is_refused(job):
    assert "Reversed splits data among 8 ranks" in job(script("habits.py SplitsForOtherRanks 4"), 2).fail()
