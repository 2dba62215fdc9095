"""What every test job would otherwise do again. The process that the hosts are forked from imports this."""

import gc
import tempfile
from importlib import import_module
from pathlib import Path

gc.disable()
for module in ("pytest", "omegaconf", "lightning_byoc.train", "lightning_byoc.training.metric_files"):
    imported = import_module(module)
with tempfile.TemporaryDirectory() as folder:
    imported.draw_curves([{"step": 1, "loss": 1}], Path(folder))
import_module("lightning_byoc.launch.preloaded")
