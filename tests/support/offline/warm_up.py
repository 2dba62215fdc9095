"""What every test job would otherwise do again. The process that the hosts are forked from imports this."""

import gc
import tempfile
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

gc.disable()
# torch and Lightning would each read every package's metadata, to look for plugins.
metadata.entry_points = cache(metadata.entry_points)
for group in ("torch.distributed.backends", "lightning.pytorch.callbacks_factory"):
    metadata.entry_points(group=group)
# The image has no omegaconf.
for module in filter(find_spec, ("pytest", "omegaconf", "lightning_byoc.train")):
    import_module(module)
with tempfile.TemporaryDirectory() as folder:
    import_module("lightning_byoc.training.metric_files").draw_curves([{"step": 1, "loss": 1}], Path(folder))
import_module("lightning_byoc.launch.preloaded")
