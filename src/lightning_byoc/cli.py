"""The `byoc` command."""

import argparse
import sys
from importlib import import_module

from lightning_byoc.sagemaker.failure import JobError

# Each command's function, and its line in `byoc --help`.
_COMMANDS = {
    "train": ("train:train", "train on this machine, or as one host of a SageMaker job"),
    "serve": ("serving.serve:serve", "answer /ping and /invocations with a trained model"),
    "rehearse": ("client.rehearse:main", "run a whole job as several hosts on this machine"),
    "verify": ("client.verify:main", "check that interruptions do not change a job's result"),
    "tune": ("client.tune:main", "search hyperparameters on this machine"),
    "report": ("client.compare_reports:main", "compare runs or trials on one page"),
    "doctor": ("client.aws.doctor:main", "check an AWS account before anything is built or rented"),
    "submit": ("client.aws.submit:main", "send a job to SageMaker and follow it"),
    "submit-tuning": ("client.aws.submit_tuning:main", "send a hyperparameter search to SageMaker"),
    "jobs": ("client.aws.jobs:list_jobs", "list SageMaker jobs"),
    "logs": ("client.aws.follow:main", "follow a SageMaker job"),
    "stop": ("client.aws.jobs:stop", "stop a SageMaker job"),
    "fetch": ("client.aws.fetch:main", "download a SageMaker job's model and output"),
    "resume": ("client.aws.resume:main", "start a new SageMaker job from another's checkpoints"),
}
# The libraries that only some commands need, and the extra that brings each.
_EXTRAS = {
    "boto3": "cloud",
    "botocore": "cloud",
    "platformdirs": "cloud",
    "optuna": "tune",
    "fastapi": "serve",
    "uvicorn": "serve",
}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(prog="byoc", description="Train Lightning models on Amazon SageMaker.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(arguments[:1]).command
    try:
        # Only the command that runs is imported, so `byoc --help` is quick and a fork can delete the rest.
        module, _, function = _COMMANDS[command][0].partition(":")
        sys.exit(getattr(import_module(f"lightning_byoc.{module}"), function)(arguments[1:]))
    except ModuleNotFoundError as error:
        missing = error.name or ""
        if missing.startswith("lightning_byoc."):
            sys.exit(f"byoc {command} needs {missing}, which was removed from this installation.")
        if missing not in _EXTRAS:
            raise
        sys.exit(f"byoc {command} needs {missing}: pip install 'lightning-byoc[{_EXTRAS[missing]}]'")
    except (JobError, OSError) as error:
        sys.exit(f"byoc {command}: {error}")
    except KeyboardInterrupt:
        sys.exit(f"byoc {command}: interrupted.")
