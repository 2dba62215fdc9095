"""Which hyperparameters may differ between a job and the checkpoint that it continues."""

import re

from lightning_byoc.sagemaker.secret_values import is_secret_name
from lightning_byoc.sagemaker.settings import SETTING_FIELDS
from lightning_byoc.sagemaker.values import canonical

# The container's own settings that change the result.
RESULT_SETTINGS = ("seed", "precision", "monitor", "monitor_mode", "early_stopping_patience")
# How long to train, at what batch size, from which folders, and how fast to load.
_MAY_DIFFER = re.compile(
    r"((max|min|num|n)-)?epochs|(max|min)-steps|max-time|.*batch-size.*|.*-dir|.*timeout|checkpoint-every-.*"
    r"|resume-from|allow-lost-state|processes-per-host|download|.*workers|pin-memory|prefetch-factor"
    r"|log-every-n-steps|num-sanity-val-steps|enable-model-summary|profiler"
)
_RATE = re.compile(r"(.*-)?(lr|learning-rate)(-.*)?|rate|eta|step-size")
_CLIPPING = re.compile(r".*clip.*|max-(grad-)?norm")


def never_matters(key: str, value: object = "") -> bool:
    """A secret may have been rotated."""
    is_secret = isinstance(value, str) and is_secret_name(key.partition(".")[2] or key, value)
    return is_secret or bool(_MAY_DIFFER.fullmatch(key.split(".")[-1]))


def is_learning_rate(key: str) -> bool:
    return bool(_RATE.fullmatch(key.split(".")[-1]))


def sets_step_size(key: str) -> bool:
    """Only a job that starts from another job's checkpoint may change these."""
    return is_learning_rate(key) or bool(_CLIPPING.fullmatch(key.split(".")[-1]))


def may_change_on_resume(key: str) -> bool:
    harmless = SETTING_FIELDS.keys() - {*map(canonical, RESULT_SETTINGS), "recipe", "lightning-command"}
    return key in harmless or never_matters(key) or sets_step_size(key)
