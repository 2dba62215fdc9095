"""Command lines: a few options of the command's own, and any other `--name value` a hyperparameter."""

import argparse
import re
import secrets
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from lightning_byoc.contract.failure import JobError
from lightning_byoc.contract.values import by_canonical_name, convert

SAMPLE_DIGITS = Path(__file__).parents[1] / "recipes" / "sample"


def job_parser(command: str, description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"byoc {command}",
        description=description,
        epilog="Any other --name value is a hyperparameter, such as --epochs 2 or --recipe my_model.py.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--channel", action="append", default=[], metavar="NAME=DIR", help="an input, such as train=./mnist"
    )
    return parser


def add_output_dir(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--output-dir",
        type=lambda text: Path(text).absolute(),
        default=str(Path("runs", unique_name())),
        metavar="DIR",
        help="where results go (default: a new folder under runs/)",
    )


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"needs a whole number of 1 or more, not {text!r}")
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
        or hyperparameters.keys() & {"data-dir", "data.data-dir", "sagemaker-program"}
        or hyperparameters.get("task", "fit") != "fit"
        or any(convert(key, hyperparameters.get(key, "false"), bool) for key in ("download", "data.download"))
    )
    return not has_data and hyperparameters.get("recipe", "autoencoder") == "autoencoder"
