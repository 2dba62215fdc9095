"""Only the job's own metric lines give SageMaker a value."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_byoc.sagemaker.failure import Failure
from lightning_byoc.sagemaker.log_lines import captured, harmless, metric_line, time_left_field
from support import RECIPES

PIECES = st.lists(
    st.sampled_from(["train", "_", "loss", "train_loss", "=", "-", "1", " ", "\n", "\u2028", "\r"])
)


@given(PIECES.map("".join))
def test_no_text_and_no_other_name_gives_the_objective(text):
    assert captured(harmless(text)) == {}
    assert text == "train_loss" or captured(metric_line({text: 0.5})) == {}


@pytest.mark.slow
def test_a_hyperparameter_cannot_forge_a_metric(job):
    forged = {"recipe": RECIPES / "wasteful.py", "max-steps": 1, "note": "a train_loss=9 b"}
    for log in (
        job(forged).succeed().log,
        job(forged | {"max-steps": "a train_loss=9"}).start().wait_for("Job failed").log,
    ):
        assert "train_loss = 9" in log and 9 not in [
            captured(line).get("Train Loss") for line in log.splitlines()
        ]


def test_the_time_left_is_left_out_if_it_is_unknown():
    assert [time_left_field(it) for it in (3725.4, float("inf"))] == [" time_left=1:02:05", ""]


def test_the_first_line_of_a_failure_names_the_root_of_a_chain():
    error = RuntimeError("no tokenizer " + "x" * 2000 + "\nSee the docs.")
    error.__cause__ = FileNotFoundError("vocab.txt")
    assert (
        "(caused by FileNotFoundError: vocab.txt)" in str(Failure.from_exception(error, "a")).splitlines()[0]
    )
