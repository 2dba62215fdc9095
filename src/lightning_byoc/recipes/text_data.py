"""The text classifier's samples: their order, their batches and their classes."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, Sampler

from lightning_byoc.recipes.files import every_ranks
from lightning_byoc.recipes.text_files import TextFiles
from lightning_byoc.sagemaker.log_lines import say

# A text and its label.
Example = tuple[str, str]


class SimilarLengths(Sampler[int]):
    """A shuffled order in which neighbours are about as long, so that a batch needs little padding.

    It does not depend on the batch size, and so not on the number of ranks.
    """

    _SORTED, _KEPT_TOGETHER = 2048, 32

    def __init__(self, examples: Sequence[Example]) -> None:
        self._lengths = torch.tensor([len(text) for text, _ in examples])

    def __len__(self) -> int:
        return len(self._lengths)

    def __iter__(self) -> Iterator[int]:
        pools = torch.randperm(len(self)).split(self._SORTED)
        order = torch.cat([pool[self._lengths[pool].argsort(stable=True)] for pool in pools])
        # A short run stays last, or it would shift every later batch across two runs.
        *runs, last = order.split(self._KEPT_TOGETHER)
        return iter(torch.cat([*(runs[place] for place in torch.randperm(len(runs))), last]).tolist())


class TextStream(IterableDataset[dict[str, Any]]):
    def __init__(self, files: TextFiles) -> None:
        self.files = files

    def __len__(self) -> int:
        """This reads every file. Only a long prediction asks, to tell the time left."""
        return sum(1 for _ in self.files.each())

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for source, index, text in self.files.each():
            yield {"source": source, "index": index, "texts": text}


def tokenize(tokenizer: Any, texts: Sequence[str], max_length: int) -> dict[str, torch.Tensor]:
    """Padded to the longest text of this batch."""
    limit = min(max_length, tokenizer.model_max_length)
    return dict(tokenizer(list(texts), truncation=True, max_length=limit, padding=True, return_tensors="pt"))


def agreed_classes(labels: Mapping[str, str]) -> list[str]:
    """The same on every rank, though a shard may lack a class. `labels` says where each one stands."""
    places = {label: place for part in reversed(every_ranks(labels)) for label, place in part.items()}
    spellings: dict[str, str] = {}
    for label, place in places.items():
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise ValueError(
                f"the labels '{other}' ({places[other]}) and '{label}' ({place}) differ only in letter case. "
                "Spell them alike, or apart."
            )
    if len(places) < 2:
        raise ValueError(f"a classifier needs two classes or more, and the labels are {list(places)}.")
    return sorted(places, key=lambda label: (int(label) if label.isdecimal() else -1, label))


def warn_of_lone_labels(examples: Iterable[Example], labels: Mapping[str, str]) -> None:
    """A misspelt label would otherwise become a class unnoticed."""
    own = Counter(label for _, label in examples)
    parts = every_ranks(own)
    for label in (label for label in own if max(part[label] for part in parts) == 1):
        say(f"Warning: the class '{label}' has only one text on this host: {labels[label]}.")


def refuse_unknown(labels: Mapping[str, str], classes: Sequence[str]) -> None:
    if unknown := labels.keys() - set(classes):
        label = min(unknown)
        raise ValueError(
            f"the label '{label}' ({labels[label]}) is not one of the training data's: {list(classes[:20])}."
        )
