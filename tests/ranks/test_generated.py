"""Generated scripts see in a job what they see under stock Lightning. benchmarks/oracle.py tries more."""

import pytest

from support import oracle
from support.features import FEATURES, feature
from support.oracle import Verdict, difference, judge, shrink
from support.programs import Program

pytestmark = pytest.mark.slow


def program(features, is_ddp=False):
    """Its sizes leave a last batch of one sample, or under DDP a short one on every rank."""
    return Program(is_ddp, (42, 18, 3) if is_ddp else (37, 13, 3), tuple(features.split()))


@pytest.mark.parametrize("seed", [0, 1])
def test_a_seeds_program_gives_the_stock_result_on_one_two_and_three_hosts(seed):
    assert judge(Program.from_seed(seed)).kind == "same"


@pytest.mark.parametrize(
    ("features", "cluster"),
    [
        ("best-checkpoint first-rank-saves csv-logger validation-list metric-computed loss-list", (2, 1)),
        (
            "prediction-writer epoch-log-file memory-logger saves-a-checkpoint step-counter loss-total "
            "appended-row",
            (2, 2),
        ),
        ("combined-cycle lazy sparse metric-of-lists class-attribute", (3, 1)),
        ("schedule-from-length reentrant callback-closure late-validation-array", (3, 1)),
        (
            "sized-stream estimated-schedule validation-stream unused metric-never-reset first-rank-tests",
            (2, 1),
        ),
        ("one-cycle kept-checkpoints mean-of-losses gradient-hook", (3, 1)),
        ("rate-finder loss-list early-log-file appended-row copies-a-file database", (1, 2)),
        ("combined-stream gathers-on-one-device log-epoch", (1, 1)),
        ("late-accumulation late-parametrization kept-by-id", (2, 1)),
    ],
)
def test_training_is_shared_and_gives_one_devices_result(features, cluster):
    assert judge(program(features), [cluster]) == Verdict("same", ran_whole=False)


@pytest.mark.parametrize(
    "features",
    [
        "sample-counter stream",
        "late-collector log-epoch",
        "step-log-file",
        "skipped-step",
        "metric-of-moments",
        "largest-loss",
        "guarded-all-reduce",
    ],
)
def test_steps_that_cannot_be_shared_run_whole_and_give_one_devices_result(features):
    assert judge(program(features), [(2, 1)]) == Verdict("same", ran_whole=True)


@pytest.mark.parametrize(
    "features",
    [
        "batch-norm gather-objects prediction-parts first-rank-saves ddp-options",
        "gather-uneven reduce-in-submodule gather-with-gradients",
        "batch-norm weight-averaging combined-shortest log-of-all-ranks",
        "batch-norm manual-every-other two-validations metric-object",
    ],
)
def test_a_script_for_several_devices_gives_stock_ddps_result(features):
    assert judge(program(features, is_ddp=True), [(2, 1)]).kind == "same"


def test_the_ranks_of_one_host_each_add_their_lines_to_a_log_under_ddp():
    assert judge(program("log-of-all-ranks", is_ddp=True), [oracle.TWO_PROCESSES]).kind == "same"


@pytest.mark.parametrize(
    ("numbers", "features", "cluster", "is_whole"),
    [
        # The schedule's last step is the number of batches in one device's epoch.
        ((42, 11, 2), "one-cycle second-trainer late-gradient-hook", (2, 1), False),
        # The last rank's last batch is a filler.
        ((41, 21, 2), "validation-stream metric-computed mean-of-losses rate-finder", (3, 1), False),
        ((38, 26, 2), "metric-of-batches", (2, 1), True),
    ],
)
def test_sizes_that_meet_by_chance_give_one_devices_result(numbers, features, cluster, is_whole):
    chosen = Program(False, numbers, tuple(features.split()))
    assert judge(chosen, [cluster]) == Verdict("same", ran_whole=is_whole)


def test_a_loader_with_its_own_iterator_weighs_an_uneven_last_batch_by_its_samples():
    uneven = Program(False, (44, 7, 2), ("loader-subclass", "two-validations", "metric-object"))
    assert judge(uneven, [(3, 1)]) == Verdict("same", ran_whole=False)


def test_a_fault_is_found_and_shrunk_to_its_feature(monkeypatch):
    planted = feature(after='seen["ranks"] = trainer.world_size')
    monkeypatch.setitem(FEATURES, "planted", planted)
    verdict = judge(faulty := program("adam planted"), [(2, 1)])
    assert verdict == Verdict("silent", (2, 1), "the result['ranks'] is 2, and not 1")
    assert shrink(faulty, verdict)[0].features == ("planted",)


@pytest.mark.parametrize("ours", [{"a": [1.0]}, {"a": [1.0, 2.0 + 100 * oracle.TOLERANCE]}, {}, None])
def test_a_missing_or_other_value_is_a_difference(ours):
    assert difference(ours, {"a": [1.0, 2.0]})
