"""Load an exported model as a user would, and compare it with the model that the job holds."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule

from lightning_byoc.runtime.checksums import checksum
from lightning_byoc.runtime.distributed import outside_a_job
from lightning_byoc.runtime.seeds import seeded

_ADVICE = "Keep what it needs in a buffer, or save it in on_save_checkpoint."


def describe_difference(
    model: LightningModule, load: Callable[[], LightningModule], example: Any
) -> str | None:
    """`example` holds the arguments and the keywords of one call of the model, if it was ever called."""
    with outside_a_job():
        try:
            with seeded(0):
                loaded = load().to(model.dtype)
        except Exception as error:
            return f"cannot be loaded again: {type(error).__name__}: {error}"
        theirs = loaded.state_dict()
        for name, value in model.state_dict().items():
            if isinstance(value, torch.Tensor) and checksum(value) != checksum(theirs.get(name)):
                return f"differs from the trained one in '{name}' when it is loaded again."
        try:
            expected = _output(model, example)
            torch.testing.assert_close(expected, _output(model, example), equal_nan=True)
        except Exception:
            return None  # there is no example, or no repeatable output to compare
        try:
            torch.testing.assert_close(_output(loaded, example), expected, equal_nan=True)
        except AssertionError:
            return f"gives other outputs than the trained one when it is loaded again. {_ADVICE}"
        except Exception as error:
            return f"fails when it is loaded again and called ({type(error).__name__}: {error}). {_ADVICE}"
    return None


@torch.no_grad()
def _output(model: LightningModule, example: Any) -> Any:
    arguments, keywords = copy.deepcopy(example)
    modes = {module: module.training for module in model.modules()}
    try:
        with seeded(0):
            return model.eval()(*arguments, **keywords)
    finally:
        for module, mode in modes.items():
            module.training = mode
