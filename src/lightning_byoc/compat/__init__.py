"""Each private name of Lightning, torch and torchmetrics that this project uses, with its reason."""

from lightning_byoc.compat.check import check_private_names

check_private_names()
