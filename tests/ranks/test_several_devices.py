"""What a script for several devices does between its ranks. tests/scripts/ranks.py holds the scripts."""

import pytest

from support.jobs import script
from support.oracle import results_in

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seeding", ["by-rank", "none"])
def test_a_random_stream_repeats_no_sample(job, seeding):
    done = job(script(f"ranks.py draws_a_stream {seeding}"), 2).succeed()
    assert len({tuple(sample) for drawn in results_in(done.log) for sample in drawn}) == 2 * 3 * 4
    assert ("take them in turns" in done.log) == (seeding == "none")


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("shapes", ["rank 0 is in all_reduce of torch.float32[1] at ranks.py:", "float32[2] at ranks.py:"]),
        ("order", ["rank 0 is in the backward pass, but rank 1 is in all_reduce of torch.float32[1] at"]),
        ("stop", ["the ranks are out of step"]),
    ],
)
def test_a_mismatch_between_ranks_fails_by_name(job, kind, words):
    reason = job(script(f"ranks.py mismatches {kind}"), 2).fail()
    assert [it for it in words if it not in reason] == []


def test_rows_that_every_rank_appends_are_in_one_file_after_a_barrier(job):
    done = job(script("ranks.py appends_to_one_file", **{"processes-per-host": 2}), 2).succeed()
    rows = ["0", "1", "2", "3", "header"]
    assert results_in(done.log) == [rows] * 4
    assert sorted((done.data_dir / "parts/rows.txt").read_text().split()) == rows
    assert list(done.hosts[1].root.glob("output/**/rows.txt")) == []
