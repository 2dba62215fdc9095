"""A Hydra project, which is run as a module."""

from pathlib import Path

import hydra
from hydra.utils import instantiate


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(config):
    trainer, data = instantiate(config.trainer), instantiate(config.data)
    trainer.fit(instantiate(config.model), data)
    (result,) = trainer.test(datamodule=data, ckpt_path=trainer.checkpoint_callback.best_model_path)
    trainer.validate(datamodule=data, ckpt_path="best")
    Path("error.txt").write_text(str(result["error"]))


if __name__ == "__main__":
    main()
