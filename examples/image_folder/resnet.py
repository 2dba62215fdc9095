"""A ResNet that learns to tell apart the folders of a folder of images. It is plain Lightning."""

import io
from pathlib import Path
from typing import Any

import lightning as L
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, random_split
from torchvision.datasets.folder import IMG_EXTENSIONS
from torchvision.models import resnet18
from torchvision.transforms import v2

DEFAULTS = {"monitor": "val_accuracy", "monitor-mode": "max"}


def prepare(size: int) -> v2.Compose:
    return v2.Compose([v2.Resize((size, size)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


def on_white(image: Image.Image) -> Image.Image:
    """Dropping the transparency would show colours that nobody can see."""
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


class Classifier(L.LightningModule):
    def __init__(self, classes: list[str], learning_rate: float = 0.001, image_size: int = 64) -> None:
        super().__init__()
        self.classes, self.learning_rate, self.image_size = classes, learning_rate, image_size
        self.resnet = resnet18(num_classes=len(classes))

    def forward(self, images: Tensor) -> Tensor:
        return self.resnet(images)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        images, classes = batch
        return nn.functional.cross_entropy(self(images), classes)

    def validation_step(self, batch: list[Tensor]) -> None:
        images, classes = batch
        self.log("val_accuracy", (self(images).argmax(1) == classes).float().mean())

    def predict_step(self, batch: list[Tensor]) -> dict[str, Any]:
        probabilities = self(batch[0]).softmax(1)
        names = [self.classes[number] for number in probabilities.argmax(1).tolist()]
        return {"class": names, "probabilities": probabilities}

    def decode_request(self, body: bytes, content_type: str) -> list[Tensor] | None:
        """Make a batch for predict_step out of a request to the endpoint."""
        if content_type not in ("image/png", "image/jpeg"):
            return None
        image = on_white(Image.open(io.BytesIO(body), formats=["PNG", "JPEG"]))
        return [prepare(self.image_size)(image)[None]]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


class Pictures(Dataset[tuple[Tensor, int]]):
    """Unlike ImageFolder, it numbers the classes alike on a host whose shard lacks one."""

    def __init__(self, folder: Path, classes: list[str] | None, size: int) -> None:
        files = sorted(file for file in folder.rglob("*") if file.suffix.lower() in IMG_EXTENSIONS)
        self.samples = [(file, classes.index(file.parent.name) if classes else -1) for file in files]
        self.prepare = prepare(size)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        file, number = self.samples[index]
        try:
            with Image.open(file) as image:
                return self.prepare(on_white(image)), number
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"{file} cannot be read: {error}") from error


class Images(L.LightningDataModule):
    def __init__(
        self, data_dir: Path, classes: list[str], batch_size: int = 32, image_size: int = 64, workers: int = 0
    ) -> None:
        super().__init__()
        self.data_dir, self.classes, self.image_size = data_dir, classes, image_size
        self.batch_size, self.workers = batch_size, workers

    def setup(self, stage: str) -> None:
        if stage == "fit":
            pictures = Pictures(self.data_dir, self.classes, self.image_size)
            self.training, self.validation = random_split(pictures, [0.9, 0.1])

    def train_dataloader(self) -> DataLoader[Any]:
        # Batch normalisation cannot learn from a last batch of one image.
        return self.loader(self.training, shuffle=True, drop_last=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return self.loader(self.validation)

    def predict_dataloader(self) -> DataLoader[Any]:
        return self.loader(Pictures(self.data_dir, None, self.image_size))

    def loader(self, images: Dataset[Any], **options: Any) -> DataLoader[Any]:
        return DataLoader(images, self.batch_size, num_workers=self.workers, **options)
