"""Each private name of Lightning, torch and torchmetrics that this project uses, with its reason."""
