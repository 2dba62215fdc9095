"""Fine-tune a causal language model on text files. This is plain Lightning, and runs without the container.

byoc rehearse --hosts 2 --source-dir examples/language_model --channel data=TEXTS -- train.py
"""

import argparse
from pathlib import Path
from typing import Any

import lightning as L
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer


class LanguageModel(L.LightningModule):
    def __init__(self, pretrained: str, learning_rate: float, recompute: bool) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network: Any = None

    def configure_model(self) -> None:
        """Built here and not in `__init__`, the model is sharded as it loads. This runs for every stage."""
        if self.network is None:
            self.network = AutoModelForCausalLM.from_pretrained(self.hparams.pretrained, dtype=torch.float32)
            self.network.train()
            if self.hparams.recompute:
                self.network.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(self, tokens: Tensor) -> Tensor:
        """The scores of the next token."""
        return self.network(tokens, use_cache=False).logits[:, -1]

    def loss(self, tokens: Tensor) -> Tensor:
        return self.network(tokens, labels=tokens, use_cache=False).loss

    def training_step(self, tokens: Tensor) -> Tensor:
        return self.loss(tokens)

    def validation_step(self, tokens: Tensor) -> None:
        self.log("val_loss", self.loss(tokens))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.hparams.learning_rate)


class Texts(L.LightningDataModule):
    """Every `.txt` file in a folder, cut into sequences of one length. The last tenth is for validation."""

    def __init__(self, folder: str, pretrained: str, length: int, batch_size: int) -> None:
        super().__init__()
        self.folder, self.pretrained, self.length, self.batch_size = folder, pretrained, length, batch_size

    def setup(self, stage: str) -> None:
        tokenizer = AutoTokenizer.from_pretrained(self.pretrained)
        tokens = []
        for file in sorted(Path(self.folder).rglob("*.txt")):
            tokens += [*tokenizer.encode(file.read_text("utf-8-sig"), verbose=False), tokenizer.eos_token_id]
        if (count := len(tokens) // self.length) < 10:
            raise ValueError(f"the .txt files in {self.folder} give {count} sequences, and 10 are needed.")
        sequences = torch.tensor(tokens[: count * self.length]).view(count, self.length)
        self.training, self.validation = sequences.tensor_split([count - count // 10])

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(list(self.training), self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(list(self.validation), self.batch_size)


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune a causal language model on text files.")
    parser.add_argument("--data", default="data")
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--recompute", action="store_true", help="use activation checkpointing")
    parser.add_argument("--strategy", default="fsdp", help="stock FSDP needs GPUs, so elsewhere use auto")
    options = parser.parse_args()

    L.seed_everything(0)
    model = LanguageModel(options.pretrained, options.learning_rate, options.recompute)
    data = Texts(options.data, options.pretrained, options.length, options.batch_size)
    # The container saves sharded checkpoints itself. Lightning's would gather the model on one rank.
    trainer = L.Trainer(strategy=options.strategy, max_epochs=1, enable_checkpointing=False, logger=False)
    trainer.validate(model, data)
    trainer.fit(model, data)


if __name__ == "__main__":
    main()
