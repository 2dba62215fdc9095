"""Refuse by name the scripts that would train one model on each host."""

import re
import shlex
import subprocess
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist
import torch.multiprocessing
from lightning import Fabric
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lightning_byoc.runtime.peers import Peers
from lightning_byoc.sagemaker.archives import unless_deleted

NEVER_FITS = (
    "the script never called Trainer.fit in its own process, so the container had nothing to distribute or "
    "resume. For other code, use an SDK entry_point without lightning-command."
)
OWN_PROCESSES = (
    "the script starts its own training processes with {}. The container starts one for each GPU, so "
    "call the function or the script that builds the Trainer directly."
)
_FABRIC = "the script uses Lightning Fabric, which has no Trainer to attach to. Use Trainer.fit."
_LAUNCHER = re.compile(
    r"(?:^|[\s/;&|])(torchrun|torch\.distributed\.(?:run|launch)|accelerate launch|fabric run|deepspeed"
    r"|mpirun|mpiexec|horovodrun)\s"
)


def install_guards(
    peers: Peers, refuse: Callable[[str], NoReturn], has_trainer: Callable[[], bool], source: Iterable[Path]
) -> None:
    _before(Fabric, "__init__", lambda *_, **__: refuse(_FABRIC))
    for name in ("spawn", "start_processes"):
        reason = OWN_PROCESSES.format("torch.multiprocessing")
        _before(torch.multiprocessing, name, lambda *_, reason=reason, **__: refuse(reason))

    def check_program(_self: Any, args: Any, *_: Any, **__: Any) -> None:
        line = shlex.join(map(str, args)) if isinstance(args, list | tuple) else str(args)
        if (launcher := _LAUNCHER.search(line)) and not line.endswith("--version"):
            refuse(OWN_PROCESSES.format(launcher[1]))

    _before(subprocess.Popen, "__init__", check_program)

    # A hand-written loop would run to its end on every host before the missing fit was noticed.
    def check_first_step(*_: Any) -> None:
        hook.remove()
        if not (has_trainer() or any(_mentions_fit(file) for file in source if file.suffix == ".py")):
            refuse(NEVER_FITS)

    hook = register_optimizer_step_pre_hook(check_first_step)

    # The job's process group exists before the script starts, and is needed after it ends.
    destroy = dist.destroy_process_group
    vars(dist).update(
        init_process_group=lambda *_, **__: setattr(peers, "are_hidden", False),
        destroy_process_group=lambda group=None: group in (None, dist.group.WORLD) or destroy(group),
    )


def _mentions_fit(file: Path) -> bool:
    with unless_deleted(file):
        return bool(re.search(rb"\.fit\(|LightningCLI", file.read_bytes()))
    return False


def _before(owner: Any, name: str, check: Callable[..., None]) -> None:
    original = getattr(owner, name)

    @wraps(original)
    def checked(*arguments: Any, **keywords: Any) -> Any:
        check(*arguments, **keywords)
        return original(*arguments, **keywords)

    setattr(owner, name, checked)
