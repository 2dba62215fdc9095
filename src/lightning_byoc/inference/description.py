"""Write a model's files besides its weights: `config.json`, `state.pt`, `code/` and how to load it."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning_byoc.checkpoints.model_state import write_exported_state
from lightning_byoc.inference.capture import Capture
from lightning_byoc.runtime.protocols import StateDict
from lightning_byoc.sagemaker.model_files import copy_files
from lightning_byoc.sagemaker.model_folder import FORMAT_VERSION, INSTRUCTIONS, write_model_config

_INSTRUCTIONS = """\
# How to load this model

With the package lightning-byoc, `lightning_byoc.load_model("model.tar.gz")` gives the trained {name}.

Without it, these lines turn the weights into a checkpoint. Run them in this folder.

```python
import json

import lightning
import torch
from safetensors.torch import load_file

with open("config.json") as file:
    config = json.load(file)
state = torch.load("state.pt", weights_only=True)
checkpoint = state["checkpoint"] | {{"pytorch-lightning_version": lightning.__version__}}
checkpoint["state_dict"] = load_file("model.safetensors") | config["extra_state"] | state["state_dict"]
checkpoint["hyper_parameters"] = config["arguments"]
torch.save(checkpoint, "model.ckpt")
```

`{name}.load_from_checkpoint("model.ckpt")` then opens it. The class is in {where}.
Pass the arguments that `config.json` lacks as keywords. If your code changed the model after building it,
build and change it in the same way, and call `load_state_dict` with `checkpoint["state_dict"]`.
"""


def write_description(folder: Path, captured: Capture, rest: StateDict, more: Mapping[str, Any]) -> None:
    """`rest` is what `write_weights` left. The model is marked as not finished."""
    copy_files(captured.files, folder / "code")
    extra_state = {name: value for name, value in rest.items() if _survives_json(value)}
    state_dict = {name: value for name, value in rest.items() if name not in extra_state}
    write_exported_state(folder, captured.state | {"state_dict": state_dict})
    config = {"format_version": FORMAT_VERSION, "finished": False, **captured.config, **more}
    file = config["code"]["modules"].get(config["model_module"])
    where = f"`code/{file}`" if file else f"the module `{config['model_module']}`"
    text = _INSTRUCTIONS.format(name=config["model_class"], where=where)
    (folder / INSTRUCTIONS).write_text(text, encoding="utf-8")
    write_model_config(folder, config | {"extra_state": extra_state})


def _survives_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return repr(json.loads(json.dumps(value))) == repr(value)
    return False
