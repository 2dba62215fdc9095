"""The default recipe: squeeze each MNIST digit into three numbers, and draw it again from them."""

from pathlib import Path
from typing import Annotated, Any

import lightning as L
import torch
from filelock import FileLock
from pydantic import Field
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import MNIST
from torchvision.utils import save_image

from lightning_byoc.recipes.digit_data import Digits, DigitStream
from lightning_byoc.recipes.digit_files import SIDE, DigitFiles
from lightning_byoc.recipes.digit_requests import decode_digits
from lightning_byoc.recipes.files import Split, contents, hold_out, on_any_host, split_to_score

# Every parameter takes part in every step, so DDP need not look for idle ones.
DEFAULTS = {"find-unused-parameters": False, "precision": "auto"}


class Autoencoder(L.LightningModule):
    def __init__(self, learning_rate: Annotated[float, Field(gt=0)] = 0.001) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.encoder = nn.Sequential(nn.Linear(SIDE * SIDE, 128), nn.ReLU(), nn.Linear(128, 3))
        self.decoder = nn.Sequential(nn.Linear(3, 128), nn.ReLU(), nn.Linear(128, SIDE * SIDE))

    def forward(self, digits: Tensor) -> Tensor:
        """Reconstruct a batch of digits, flat or square, with pixels from 0 to 1."""
        if digits.shape[1:] != (SIDE * SIDE,):
            return self.forward(digits.reshape(-1, SIDE * SIDE)).reshape(digits.shape)
        drawn: Tensor = self.decoder(self.encoder(digits))
        return drawn

    def training_step(self, digits: Tensor) -> Tensor:
        return nn.functional.mse_loss(self(digits), digits)

    def validation_step(self, digits: Tensor) -> None:
        self.log("val_loss", nn.functional.mse_loss(self(digits), digits))

    def test_step(self, digits: Tensor) -> None:
        self.log("test_loss", nn.functional.mse_loss(self(digits), digits))

    def predict_step(self, batch: dict[str, Any]) -> dict[str, Any]:
        digits = batch.pop("digits").flatten(1).to(self.dtype)
        code = self.encoder(digits)
        return batch | {"code": code, "error": (self.decoder(code) - digits).square().mean(1)}

    def decode_request(self, body: bytes, content_type: str) -> dict[str, Tensor] | None:
        digits = decode_digits(body, content_type)
        return None if digits is None else {"digits": torch.from_numpy(digits)}

    def pipeline_stages(self) -> list[nn.Module]:
        return [self.encoder[:2], self.encoder[2:], self.decoder[:2], self.decoder[2:]]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        # The fused kernel is much faster, but Lightning cannot clip its mixed-precision gradients.
        fused = not self.trainer.gradient_clip_val
        return torch.optim.Adam(self.parameters(), lr=self.learning_rate, fused=fused)

    def report(self, folder: Path) -> None:
        """Draw twelve digits, with their reconstructions beneath them."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        shown = next(digits for digits in (data.test, data.validation, data.train) if len(digits))
        digits = shown.__getitems__(list(range(min(12, len(shown))))).to(self.device, self.dtype)
        both = torch.cat([digits, self(digits)]).float().reshape(-1, 1, SIDE, SIDE)
        enlarged = nn.functional.interpolate(both, scale_factor=2)
        save_image(enlarged, folder / "reconstructions.png", nrow=len(digits), pad_value=1)


class MnistData(L.LightningDataModule):
    def __init__(
        self,
        data_dir: Path | None = None,
        validation_dir: Path | None = None,
        test_dir: Path | None = None,
        batch_size: Annotated[int, Field(gt=0)] = 32,
        download: bool = False,
        seed: int = 0,
        augment: bool = False,
        predict_dir: Path | None = None,
    ) -> None:
        super().__init__()
        self.data_dir, self.validation_dir, self.test_dir = data_dir, validation_dir, test_dir
        self.batch_size, self.seed, self.augment, self.predict_dir = batch_size, seed, augment, predict_dir
        self.download = download and not (data_dir and DigitFiles(data_dir).by_split)
        if self.download:
            self.data_dir = Path(torch.hub.get_dir()) / "mnist"

    def prepare_data(self) -> None:
        if self.download and self.data_dir:
            self.data_dir.mkdir(parents=True, exist_ok=True)
            # Rehearsed hosts share this cache.
            with FileLock(self.data_dir / ".lock"):
                MNIST(self.data_dir, download=True)

    def setup(self, stage: str) -> None:
        if stage == "predict" or hasattr(self, "test"):
            return
        if self.data_dir is None:
            raise ValueError(
                "there are no digits to train on. Add a channel named 'train', or set download=true."
            )
        files = DigitFiles(self.data_dir)
        if stage != "test":
            self._split(files)
        self.test = self._channel(self.test_dir, "test") if self.test_dir else self._resident(files, "test")

    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=torch.as_tensor)

    def val_dataloader(self) -> DataLoader[Tensor]:
        return self._for_scoring(self.validation)

    def test_dataloader(self) -> DataLoader[Tensor]:
        return self._for_scoring(self.test)

    def predict_dataloader(self) -> DataLoader[dict[str, Any]]:
        folder = self.predict_dir or self.data_dir
        assert folder, "there are no digits to score. Add a channel named 'predict'."
        return DataLoader(DigitStream(DigitFiles(folder)), max(self.batch_size, 512))

    def _split(self, files: DigitFiles) -> None:
        pixels, rows = self._resident(files, "train").pixels, None
        if not len(pixels):
            raise ValueError(_none_found("training", files.folder))
        if self.validation_dir:
            self.validation = self._channel(self.validation_dir, "validation")
        elif "validation" in on_any_host(files.by_split):
            self.validation = self._resident(files, "validation")
        else:
            rows, held = hold_out(len(pixels), self.seed)
            self.validation = Digits(pixels, held)
        self.train = Digits(pixels, rows, self.augment)

    def _for_scoring(self, digits: Digits) -> DataLoader[Tensor]:
        # The mean error does not depend on the batch size, and large batches are quicker.
        return DataLoader(digits, max(self.batch_size, 512), collate_fn=torch.as_tensor)

    def _channel(self, folder: Path, split: Split) -> Digits:
        files = DigitFiles(folder)
        if not (chosen := split_to_score(split, files.by_split)):
            raise ValueError(_none_found(split, folder))
        return self._resident(files, chosen)

    def _resident(self, files: DigitFiles, split: Split) -> Digits:
        trainer = self.trainer
        pixels = files.read(split, shared=bool(trainer and trainer.num_devices > 1))
        return Digits(torch.from_numpy(pixels).reshape(-1, SIDE * SIDE))


def _none_found(purpose: str, folder: Path) -> str:
    return f"no {purpose} digits (IDX, mnist.npz, PNG or JPEG) in {folder}. {contents(folder)}"
