"""Imported once on each host, by the process from which the workers are forked."""

import gc
import weakref
from importlib import import_module

# These imports make a million objects and no garbage; collecting meanwhile costs seconds.
gc.disable()
import_module("torch.utils.tensorboard")
import_module("lightning_byoc.inference.export")
import_module("lightning_byoc.inference.check.clean_load")
import_module("lightning_byoc.frontends.script.run")
# A worker runs its exit handlers. Those that it would inherit only take torch's operators apart, slowly.
for finalizer in [it for it in gc.get_objects() if type(it) is weakref.finalize]:
    finalizer.atexit = False
# Frozen objects are never walked again, so their pages stay shared between the workers.
gc.freeze()
gc.enable()
