"""A stop saves at once, whatever drives the optimizer, and the gradients so far are not lost."""

import pytest
import stepping
import torch
from safetensors.torch import load_file

from support.jobs import script

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("PlainOptimizer", "ddp"), ("PlainOptimizer", "fsdp"), ("NoOptimizer", "ddp"), ("Accumulates", "ddp")],
)
def test_a_stop_in_the_middle_of_a_step_repeats_no_batch(job, name, strategy):
    asked = script(f"stepping.py {name} 4", strategy=strategy)
    stopped = job(asked, 2, variables={"STOP_AT": "1:1"}).interrupt()
    done = stopped.restarted(job).succeed()
    assert [it.hosts[0].log.count("BATCH") for it in (stopped, done)] == [6, 6]
    stock = stepping.fit(name, 8).state_dict()
    torch.testing.assert_close(load_file(done.model_dir / "model.safetensors"), stock)
