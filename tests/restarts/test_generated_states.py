"""Generated scripts end the same when they are stopped and killed. benchmarks/oracle.py tries more."""

import pytest

from support.features import FEATURES, feature
from support.oracle import Verdict, judge_restarts
from support.programs import Program

pytestmark = pytest.mark.slow
# In the second epoch, and then in the third.
TWICE = ["SIGTERM batch first 6", "SIGKILL batch first 11"]


def program(features, is_ddp=False):
    return Program(is_ddp, (48, 12, 3), tuple(features.split()))


@pytest.mark.parametrize(
    "features",
    [
        "global-counter nested-dicts closure-counter default-argument class-counter slots-and-enum iterators "
        "shared-list long-list kept-by-id swapped-loss popped-stages forward-hook first-weights "
        "own-scheduler pseudo-labels own-generators learnt-tensor "
        "noisy-transform open-file late-gradient-hook lock-and-clock",
        "own-average swapped-optimizer late-accumulation counting-stream-in-kept-workers",
        "held-group last-gradient endless-stream validation-stream-moves-on",
        "manual-every-other counting-transform-in-kept-workers",
        "late-validation-array reloaded-hardest",
        "lookahead replay-buffer",
    ],
    ids=lambda features: features.split()[-1],
)
def test_an_interrupted_script_gives_the_stock_result(features):
    interruptions = ["SIGTERM batch first 5", "SIGKILL epoch first 6"]
    verdict = judge_restarts(program(features), 0, interruptions, hosts=1, against_stock=True)
    assert (verdict.kind, verdict.resumed) == ("same", 2), verdict.detail


@pytest.mark.parametrize(
    ("features", "hosts"),
    [
        ("grown-model dropout noisy-transform-in-workers", 1),
        ("late-parametrization weighted-sampler", 1),
        ("late-collector endless-sampler", 2),
    ],
)
def test_an_interrupted_script_gives_an_undisturbed_jobs_result(features, hosts):
    assert judge_restarts(program(features), 0, ["SIGTERM batch first 3", TWICE[1]], hosts).kind == "same"


def test_ddp_shares_buffers_after_a_restart_only_where_it_would_have():
    manual = program("batch-norm manual-every-other", is_ddp=True)
    assert judge_restarts(manual, 0, ["SIGTERM batch first 3"], hosts=2) == Verdict("same", resumed=1)


@pytest.mark.parametrize("features", ["combined-stream", "combined-cycle"])
def test_an_epoch_goes_on_after_a_stop_at_the_end_of_a_repeated_loader(features):
    # The short loader has two batches, so its second pass ends with the fourth of five steps.
    five_steps = Program(False, (49, 5, 2), (features,))
    verdict = judge_restarts(five_steps, 0, ["SIGTERM batch first 4"], hosts=1, against_stock=True)
    assert verdict == Verdict("same", resumed=1)


def test_the_sanity_checks_scores_stay_those_of_the_first_weights(monkeypatch):
    records = feature(
        top="import dataclasses\n@dataclasses.dataclass\nclass Score:\n    value: float",
        init="self.records = []",
        val_step="self.records.append({'split': 'val', 'scores': (loss.item(), Score(loss.item()))})",
        after="seen['records'] = [model.records[0]['scores'][0], model.records[0]['scores'][1].value]",
    )
    monkeypatch.setitem(FEATURES, "records", records)
    averaged = program("mean-of-losses weight-averaging records")
    assert judge_restarts(averaged, 0, TWICE[:1], hosts=1, against_stock=True) == Verdict("same", resumed=1)


def test_a_lesson_of_the_second_attempt_reaches_the_third():
    twice_taught = Program(False, (38, 8, 2), ("reentrant", "learnt-tensor", "reloaded-hardest"))
    interruptions = ["SIGKILL batch first 1", "SIGKILL epoch first 1"]
    assert judge_restarts(twice_taught, 10156, interruptions, hosts=2) == Verdict("same", resumed=1)


def test_state_that_a_restart_loses_is_found(monkeypatch):
    planted = feature(
        step='os.environ["STEPS"] = os.environ.get("STEPS", "") + "x"',
        after='seen["x"] = os.environ["STEPS"]',
    )
    monkeypatch.setitem(FEATURES, "planted", planted)
    assert judge_restarts(program("planted"), 0, TWICE[:1], hosts=1, against_stock=True).kind == "silent"
