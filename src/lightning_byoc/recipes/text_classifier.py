"""Fine-tune a Hugging Face encoder, with a classification head, on labelled text."""

from pathlib import Path
from typing import Annotated, Any

import lightning as L
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from lightning_byoc.recipes import text_data
from lightning_byoc.recipes.files import Split, contents, hold_out, on_any_host, split_to_score
from lightning_byoc.recipes.text_data import Example, SimilarLengths, TextStream, tokenize
from lightning_byoc.recipes.text_encoder import EXPORTED, download, locate
from lightning_byoc.recipes.text_files import TextFiles
from lightning_byoc.recipes.text_tables import requested_texts

DEFAULTS = {
    "epochs": 4,
    "precision": "auto",
    "monitor": "val_accuracy",
    "monitor-mode": "max",
    "early-stopping-patience": 2,
    "trainer.gradient-clip-val": 1.0,
}

_BERT, _MAX_LENGTH = "google-bert/bert-base-uncased", 256
_WARM_UP_SHARE = 0.1
_TEXTS_PER_PASS = 16
Length = Annotated[int, Field(ge=4)]


class TextClassifier(L.LightningModule):
    network: Any

    def __init__(
        self,
        pretrained: str = _BERT,
        learning_rate: Annotated[float, Field(gt=0)] = 3e-5,
        weight_decay: Annotated[float, Field(ge=0)] = 0.01,
        max_length: Length = _MAX_LENGTH,
        text_column: str = "text",
        pretrained_dir: Path | None = None,
        model_dir: Path | None = None,
    ) -> None:
        super().__init__()
        self.pretrained, self.pretrained_dir, self.model_dir = pretrained, pretrained_dir, model_dir
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.max_length, self.text_column = max_length, text_column

    @property
    def classes(self) -> list[str]:
        return [label for _, label in sorted(self.network.config.id2label.items())]

    def prepare_data(self) -> None:
        if self.trainer.state.fn == "fit":
            download(AutoModel, locate(self.pretrained, self.pretrained_dir))

    def setup(self, stage: str) -> None:
        """The head's size is known only once the data has been read."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if stage == "fit":
            classes = text_data.agreed_classes(data.training_labels)
            self.tokenizer = data.tokenizer
            self.network = AutoModelForSequenceClassification.from_pretrained(
                locate(self.pretrained, self.pretrained_dir),
                id2label=dict(enumerate(classes)),
                label2id={label: number for number, label in enumerate(classes)},
                ignore_mismatched_sizes=True,
                local_files_only=True,
                dtype=torch.float32,
            ).train()
        self.configure_model()
        text_data.refuse_unknown(data.scoring_labels, self.classes)
        most = getattr(self.network.config, "max_position_embeddings", self.max_length)
        if self.max_length > most:
            raise ValueError(
                f"max-length is {self.max_length}, but this encoder takes at most {most} tokens."
            )

    def configure_model(self) -> None:
        """A trained model is rebuilt from its own folder, with no network."""
        if self.model_dir and not hasattr(self, "network"):
            folder = Path(self.model_dir, EXPORTED)
            self.tokenizer = AutoTokenizer.from_pretrained(folder)
            self.network = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(folder))

    def export(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder / EXPORTED)
        self.network.config.save_pretrained(folder / EXPORTED)

    def forward(self, texts: list[str]) -> Tensor:
        """Each text's probabilities, in the order of `classes`."""
        probabilities = torch.empty(len(texts), len(self.classes), device=self.device)
        # Texts of about one length go together, so that little is padding.
        for rows in torch.tensor([len(text) for text in texts]).argsort(stable=True).split(_TEXTS_PER_PASS):
            tokens = tokenize(self.tokenizer, [texts[row] for row in rows], self.max_length)
            logits = self.network(**{name: part.to(self.device) for name, part in tokens.items()}).logits
            probabilities[rows] = logits.float().softmax(-1)
        return probabilities

    def training_step(self, batch: dict[str, Any]) -> Tensor:
        return self._score(batch)[0]

    def validation_step(self, batch: dict[str, Any]) -> None:
        self.log_dict(dict(zip(("val_loss", "val_accuracy"), self._score(batch), strict=True)))

    def test_step(self, batch: dict[str, Any]) -> None:
        self.log_dict(dict(zip(("test_loss", "test_accuracy"), self._score(batch), strict=True)))

    def predict_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        probabilities, classes = self(batch.pop("texts")), self.classes
        return batch | {
            "label": [classes[number] for number in probabilities.argmax(-1).tolist()],
            "probabilities": dict(zip(classes, probabilities.T, strict=True)),
        }

    def decode_request(self, body: bytes, content_type: str) -> dict[str, list[str]] | None:
        texts = requested_texts(body, content_type, self.text_column)
        return {"texts": texts} if texts else None

    def configure_optimizers(self) -> Any:
        # Biases and normalisation gains do not decay.
        groups = [
            {"params": [p for p in self.parameters() if (p.ndim > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, self.weight_decay), (False, 0.0))
        ]
        # Lightning cannot clip the fused kernel's gradients under 16-bit mixed precision's scaler.
        optimizer = torch.optim.AdamW(groups, self.learning_rate, fused="mixed" not in self.trainer.precision)
        steps = self.trainer.estimated_stepping_batches
        warm_up = max(1, steps * _WARM_UP_SHARE)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: max(0, min(1, (step + 1) / warm_up, (steps - step) / max(1, steps - warm_up))),
        )
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def _score(self, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
        logits, numbers = self.network(**batch["tokens"]).logits, self.network.config.label2id
        targets = torch.tensor([numbers[label] for label in batch["labels"]])
        targets = targets.to(logits.device, non_blocking=True)
        return nn.functional.cross_entropy(logits, targets), (logits.argmax(-1) == targets).double().mean()


class TextData(L.LightningDataModule):
    def __init__(
        self,
        data_dir: Path,
        validation_dir: Path | None = None,
        test_dir: Path | None = None,
        predict_dir: Path | None = None,
        pretrained: str = _BERT,
        max_length: Length = _MAX_LENGTH,
        text_column: str = "text",
        label_column: str = "label",
        batch_size: Annotated[int, Field(gt=0)] = 16,
        seed: int = 0,
        pretrained_dir: Path | None = None,
        model_dir: Path | None = None,
    ) -> None:
        super().__init__()
        self.data_dir, self.validation_dir, self.test_dir = data_dir, validation_dir, test_dir
        self.pretrained, self.pretrained_dir, self.model_dir = pretrained, pretrained_dir, model_dir
        self.predict_dir, self.columns = predict_dir, (text_column, label_column)
        self.max_length, self.batch_size, self.seed = max_length, batch_size, seed
        # Each label that this host has read, with where it first stands.
        self.training_labels: dict[str, str] = {}
        self.scoring_labels: dict[str, str] = {}

    def prepare_data(self) -> None:
        if self.trainer and self.trainer.state.fn == "fit":
            download(AutoTokenizer, locate(self.pretrained, self.pretrained_dir))

    def setup(self, stage: str) -> None:
        if stage == "predict" or hasattr(self, "test"):
            return
        files = TextFiles(self.data_dir, *self.columns)
        if stage == "fit":
            self._split(files)
        location = locate(self.pretrained, self.pretrained_dir) if stage == "fit" else None
        location = location or str(Path(self.model_dir or "", EXPORTED))
        self.tokenizer = AutoTokenizer.from_pretrained(location, local_files_only=True)
        self.test = self._for_scoring(self.test_dir, files, "test")

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader(self.train, SimilarLengths(self.train))

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader(sorted(self.validation, key=lambda example: len(example[0])))

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader(sorted(self.test, key=lambda example: len(example[0])))

    def predict_dataloader(self) -> DataLoader[Any]:
        files = TextFiles(self.predict_dir or self.data_dir, *self.columns)
        return DataLoader(TextStream(files), 8 * _TEXTS_PER_PASS)

    def collate(self, examples: list[Example]) -> dict[str, Any]:
        texts, labels = zip(*examples, strict=True)
        return {"tokens": tokenize(self.tokenizer, texts, self.max_length), "labels": list(labels)}

    def _loader(self, examples: Any, sampler: SimilarLengths | None = None) -> DataLoader[Any]:
        pinned = bool(self.trainer and self.trainer.strategy.root_device.type == "cuda")
        return DataLoader(
            examples, self.batch_size, sampler=sampler, collate_fn=self.collate, pin_memory=pinned
        )

    def _split(self, files: TextFiles) -> None:
        self.train = files.read("train", known=self.training_labels)
        if not self.train:
            raise ValueError(_none_found("training", files.folder))
        text_data.warn_of_lone_labels(self.train, self.training_labels)
        if self.validation_dir or "validation" in on_any_host(files.by_split):
            self.validation = self._for_scoring(self.validation_dir, files, "validation")
        else:
            kept, held = hold_out(len(self.train), self.seed)
            self.train, self.validation = [self.train[row] for row in kept], [self.train[row] for row in held]

    def _for_scoring(self, channel: Path | None, training: TextFiles, split: Split) -> list[Example]:
        if not channel:
            return training.read(split, known=self.scoring_labels)
        files = TextFiles(channel, *self.columns)
        if not (chosen := split_to_score(split, files.by_split)):
            raise ValueError(_none_found(split, channel))
        return files.read(chosen, known=self.scoring_labels)


def _none_found(purpose: str, folder: Path) -> str:
    return f"no {purpose} texts (CSV, TSV, JSON Lines, or pos/ and neg/) in {folder}. {contents(folder)}"
