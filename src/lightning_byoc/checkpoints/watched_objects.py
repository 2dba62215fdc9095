"""Which objects of a fit are watched for changes, and from when."""

import sys
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.optim import Optimizer
from torchmetrics import Metric

from lightning_byoc.compat.attributes import metrics_own, optimizer_wrappers
from lightning_byoc.compat.loop_state import fit_loaders, given_loaders
from lightning_byoc.compat.trainer import callbacks_of, datamodule_of
from lightning_byoc.runtime.user_modules import is_users_module, users_modules
from lightning_byoc.snapshot.baseline import Baseline, Node
from lightning_byoc.snapshot.inner_state import is_generator
from lightning_byoc.snapshot.kinds import Kind, kind_of
from lightning_byoc.snapshot.parts import CONTENT, MEMORY
from lightning_byoc.snapshot.save import edits_for, fits_in

# A loader that is made again may depend on the weights, so this much of its content is always saved.
_PINNED_BYTES = 2**22
_MODULE = "module "


class WatchedObjects:
    """The objects get their addresses in rounds, so that what a restart loads early cannot shift them."""

    def __init__(self, trainer: Trainer, splits_model: bool) -> None:
        self._trainer, self._splits_model = trainer, splits_model
        self.baseline = Baseline(self._hidden)
        # The ids of the model's layers and metrics, and of the Trainer's optimizers.
        self._registered: set[int] = set()

    def begin_round(self, stage: str, reads: bool = False) -> None:
        """All that is there now counts as unchanged. Only with `reads` is large content looked at."""
        model = self._trainer.lightning_module
        self._registered = set(map(id, (*model.modules(), *self._trainer.optimizers)))
        buffers = () if self._splits_model else model.state_dict(keep_vars=True).values()
        self.baseline.weights |= {id(it) for it in (*model.parameters(), *buffers) if isinstance(it, Tensor)}
        self.baseline.start_again(self._roots(), stage, reads)
        self.baseline.weights &= self.baseline.nodes.keys()

    def add_loaders(self, name: str, is_reloaded: bool) -> list[Node]:
        """`name` is that of the hook that has just made them."""
        loaders = self.loaders(name)
        nodes = self.baseline.add({path: it.given for path, it in loaders.items()}, name)
        # Such a library brings its own reader back.
        stateful = [it.given for it in loaders.values() if it.restores_itself]
        for node in self.baseline.reachable(stateful, lambda it: is_data(it) and not _is_users(it)):
            node.kind, node.parts, node.is_summed = Kind.HANDLE, {}, False
        self._pin([it for it in nodes if is_reloaded and CONTENT in it.parts], whole=False)
        return nodes

    def add_late_modules(self) -> list[Node]:
        """Nobody saw what a module that training has imported held at first, so all of it is saved."""
        late = {name: it for name, it in users_modules().items() if id(it) not in self.baseline.nodes}
        nodes = [node for name, it in late.items() for node in self.baseline.add({name: it}, _MODULE + name)]
        self._pin(nodes, whole=True)
        return nodes

    def late_modules(self) -> list[str]:
        return [name for name, it in self.baseline.roots.items() if it.address[0] == _MODULE + name]

    def loaders(self, name: str | None = None) -> dict[str, Any]:
        """The job's loaders, by the names that users know them by."""
        found: dict[str, Any] = {}
        for hook, each in fit_loaders(self._trainer).items():
            names = [f"{hook}[{place}]" for place in range(len(each))] if len(each) > 1 else [hook]
            found |= dict(zip(names, each, strict=False)) if name in (None, hook) else {}
        return found

    def data_of(self, values: Iterable[Any]) -> set[Node]:
        return self.baseline.reachable(values, is_data)

    def _pin(self, nodes: list[Node], whole: bool) -> None:
        for node in (it for it in nodes if it.kind is Kind.OPEN or is_generator(it.value)):
            keys = [key for key in node.parts if key == CONTENT or (whole and key[0] != "<")]
            edits = edits_for(self.baseline, {node: {key: node.parts[key] for key in keys}})
            if fits_in(self.baseline, edits, _PINNED_BYTES):
                node.pinned = frozenset(keys)

    def _roots(self) -> dict[str, Any]:
        trainer, model = self._trainer, self._trainer.lightning_module
        roots: dict[str, Any] = {"model": model, "datamodule": datamodule_of(trainer), "trainer": trainer}
        counts = Counter[str]()
        for owner in (*callbacks_of(trainer), *trainer.loggers):
            counts.update([name := type(owner).__name__])
            roots[name + "'" * (counts[name] - 1)] = owner
        # A package that `requirements.txt` has installed may be the user's code too.
        home = type(model).__module__
        roots |= users_modules() | ({} if home.startswith("lightning") else {home: sys.modules.get(home)})
        roots |= {
            name: it for name, it in given_loaders(trainer).items() if it not in (model, roots["datamodule"])
        }
        roots |= {f"model.optimizers()[{place}]": it for place, it in enumerate(optimizer_wrappers(trainer))}
        parameters = model.named_parameters(prefix="model") if self._splits_model else ()
        return roots | dict(parameters) | {"trainer.strategy": trainer.strategy}

    def _hidden(self, value: Any) -> Collection[Any]:
        """What the rest of a checkpoint holds, or what a strategy keeps changing."""
        if id(value) in self.baseline.weights:
            return ("grad", MEMORY, "__class__") if self._splits_model else ("grad",)
        if id(value) not in self._registered:
            return ()
        if isinstance(value, Optimizer):
            # A wrapper may save only what it wraps, and torch's loading turns every tensor into floats.
            is_stock = type(value).state_dict is Optimizer.state_dict and not _is_users(value)
            is_saved = (is_stock or self._splits_model) and any(
                value is it for it in self._trainer.optimizers
            )
            return ("state",) if is_saved else ()
        hidden = metrics_own(value) if isinstance(value, Metric) else set()
        return hidden | {"_parameters"} if self._splits_model else hidden


def is_data(value: Any) -> bool:
    """A dataset may hold the model, which does not make the model data."""
    return not issubclass(type(value), LightningModule | Trainer | Callback | Optimizer)


def _is_users(value: Any) -> bool:
    return kind_of(value) is Kind.OPEN and is_users_module(getattr(value, "__module__", None))
