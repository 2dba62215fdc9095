"""Imported once on each host, by the process from which the workers are forked."""

import gc

# These imports make a million objects and no garbage; collecting meanwhile costs seconds.
gc.disable()
import torch.utils.tensorboard  # noqa: E402, F401

# Frozen objects are never walked again, so their pages stay shared between the workers.
gc.freeze()
gc.enable()
