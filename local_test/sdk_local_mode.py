"""Train in two containers through the SageMaker SDK's local mode, with no AWS account."""

import argparse
from pathlib import Path

from sagemaker.estimator import Estimator

from lightning_byoc.client.local_mode import local_session
from lightning_byoc.sagemaker.flags import SAMPLE_DIGITS, add_output_dir, hyperparameter_flags

# Local mode wants a role, and never uses it.
ROLE = "arn:aws:iam::000000000000:role/local"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Any other --name value is a hyperparameter.", allow_abbrev=False
    )
    parser.add_argument("--image", default="lightning-byoc")
    parser.add_argument("--data-dir", type=Path, default=SAMPLE_DIGITS)
    add_output_dir(parser)
    options, words = parser.parse_known_args()
    options.output_dir.mkdir(parents=True, exist_ok=True)
    with local_session() as session:
        estimator = Estimator(
            options.image,
            ROLE,
            instance_type="local",
            instance_count=2,
            hyperparameters={"epochs": 2, **hyperparameter_flags(words)},
            output_path=f"file://{options.output_dir}",
            sagemaker_session=session,
        )
        estimator.fit({"train": f"file://{options.data_dir.resolve()}"})
    print(f"model.tar.gz and output.tar.gz are in {options.output_dir}")


if __name__ == "__main__":
    main()
