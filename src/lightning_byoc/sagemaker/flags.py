"""Command lines: a few options of the command's own, and any other `--name value` a hyperparameter."""

import itertools
import re
import secrets
import shlex
import time
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning_byoc.sagemaker.command import COMMAND_KEY
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.values import by_canonical_name, convert

SAMPLE_DIGITS = Path(__file__).parents[1] / "recipes" / "sample"


class _JobParser(ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> tuple[Any, list[str]]:
        """The words after `--` become the hyperparameter that holds a script's command."""
        own = list(itertools.takewhile("--".__ne__, args))
        options, words = super().parse_known_args(own, namespace)
        if len(own) < len(args):
            words.append(f"--{COMMAND_KEY}={shlex.join(args[len(own) + 1 :])}")
        return options, words


def command_parser(command: str, description: str, kind: Any = ArgumentParser) -> ArgumentParser:
    """An abbreviated flag could be a hyperparameter's name."""
    parser: ArgumentParser = kind(prog=f"byoc {command}", description=description, allow_abbrev=False)
    return parser


def job_parser(command: str, description: str) -> ArgumentParser:
    parser = command_parser(command, description, _JobParser)
    parser.epilog = (
        "Any other --name value is a hyperparameter, such as --epochs 2 or --recipe my_model.py. "
        "To run your own script, end with -- and its command, such as -- train.py --lr 0.1."
    )
    channel = "an input, such as train=./mnist"
    parser.add_argument("--channel", action="append", default=[], metavar="NAME=DIR", help=channel)
    add_aws_secret(parser)
    return parser


def add_aws_secret(parser: ArgumentParser) -> None:
    reads = "the job reads the variable NAME from the secret ID in Secrets Manager"
    parser.add_argument("--aws-secret", action="append", default=[], metavar="NAME=ID", help=reads)


def add_output_dir(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir",
        type=lambda text: Path(text).absolute(),
        default=str(Path("runs", unique_name())),
        metavar="DIR",
        help="where results go (default: a new folder under runs/)",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
    return int(text)


def unique_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def hyperparameter_flags(words: Sequence[str]) -> dict[str, str]:
    """By name as written. As on most command lines, the last of a repeated flag wins."""
    flags = {}
    remaining = list(reversed(words))
    while remaining:
        word = remaining.pop()
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("--") or not name:
            raise JobError(f"unexpected argument {word!r}. Hyperparameters are written --name value.")
        if not equals:
            value = remaining.pop() if remaining and not remaining[-1].startswith("--") else "true"
        flags[name] = value
    return flags


def channel_flags(flags: Iterable[str]) -> dict[str, str]:
    channels: dict[str, str] = {}
    for flag in flags:
        name, _, location = flag.partition("=")
        if not location or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", name):
            raise JobError(f"--channel takes NAME=DIR, such as train=./mnist, not {flag!r}.")
        if channels.setdefault(name, location) != location:
            raise JobError(f"channel '{name}' is given twice.")
    return channels


def channel_folder(name: str, location: str) -> Path:
    folder = Path(location).expanduser().resolve()
    if not (folder.is_dir() or (name == "model" and folder.is_file())):
        raise JobError(f"channel '{name}': {folder} is not a folder.")
    return folder


def laptop_channels(flags: Iterable[str], hyperparameters: Mapping[str, str]) -> dict[str, Path]:
    """The channels of a run on this machine. The autoencoder, given no data at all, gets the sample."""
    channels = {name: channel_folder(name, location) for name, location in channel_flags(flags).items()}
    if not lacks_digits(channels, hyperparameters):
        return channels
    print("No --channel was given, so this run uses the packaged sample of MNIST.", flush=True)
    return {"train": SAMPLE_DIGITS}


def lacks_digits(channels: Mapping[str, object], hyperparameters: Mapping[str, str]) -> bool:
    """Whether this is the autoencoder, with no data at all."""
    hyperparameters = by_canonical_name(hyperparameters)
    has_data = (
        channels
        or hyperparameters.keys() & {"data-dir", "data.data-dir", "sagemaker-program", COMMAND_KEY}
        or hyperparameters.get("task", "fit") != "fit"
        or any(convert(key, hyperparameters.get(key, "false"), bool) for key in ("download", "data.download"))
    )
    return not has_data and hyperparameters.get("recipe", "autoencoder") == "autoencoder"
