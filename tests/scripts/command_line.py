from lightning.pytorch.cli import LightningCLI
from shapes import Points, Regressor

if __name__ == "__main__":
    LightningCLI(Regressor, Points)
