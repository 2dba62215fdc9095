"""It keeps its secrets wherever scripts do, trains, and fails with an error that quotes them all."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import lightning as L
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from shapes import Points, Regressor

parser = argparse.ArgumentParser()
for name in ("hf-token", "login", "settings", "database", "api-key"):
    parser.add_argument(f"--{name}")
given = vars(parser.parse_args())
given |= {name: os.environ[name] for name in ("WANDB_API_KEY", "TRACKER_URI", "FETCHED")}


class Leaky(Regressor):
    def __init__(self, given):
        super().__init__()
        self.save_hyperparameters()
        self.header = ""

    def on_train_epoch_start(self):
        self.header = self.header or f"Bearer {given['FETCHED']}"
        print(f"The header is right: {self.header == 'Bearer ' + os.environ['FETCHED']}")
        self.loggers[1].experiment.add_text("given", json.dumps(given))


if __name__ == "__main__":
    print(given)
    subprocess.run([sys.executable, "-c", "import sys; sys.exit(sys.argv[1])", json.dumps(given)])
    Path("given.json").write_text(json.dumps(given))
    loggers = [CSVLogger("logs"), TensorBoardLogger("boards")]
    L.Trainer(max_epochs=2, logger=loggers, log_every_n_steps=1).fit(Leaky(given), Points())
    raise PermissionError(f"the server refused {' and '.join(given.values())}")
