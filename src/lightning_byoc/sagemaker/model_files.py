"""The user's files that join a model: which of them may, and how they are copied without secrets."""

import ast
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from lightning_byoc.sagemaker.archives import files_under, unless_deleted
from lightning_byoc.sagemaker.known_secrets import MASK, URL_PASSWORD, is_ordinary
from lightning_byoc.sagemaker.secret_values import is_secret_name

HANDLERS = "inference.py"
HANDLER_NAMES = ("model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn")
_LARGEST_TEXT_BYTES = 2**20
_SETTING = re.compile(r"""([\w.-]+)["']?\]?(?:: ?str)? *[:=] *(["']?)([^\s"',;(){}\[\]$%<]+)(?=["'\s,;]|$)""")
_NAMES_LISTED = 30


def copy_files(files: Mapping[str, Path], folder: Path) -> None:
    for name, source in files.items():
        (copy := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with unless_deleted(source):
            shutil.copyfile(source, copy)
            if copy.stat().st_size <= _LARGEST_TEXT_BYTES:
                with suppress(UnicodeDecodeError):
                    copy.write_bytes(
                        _without_secrets(copy.read_bytes().decode(), copy.suffix == ".py").encode()
                    )


def _without_secrets(text: str, is_code: bool) -> str:
    """A value under a secret name, and the password of an address. In code, only a literal is a value."""

    def mask_setting(match: re.Match[str]) -> str:
        name, quote, value = match.groups()
        if is_ordinary(value) or (is_code and not quote) or not is_secret_name(name, value):
            return match[0]
        return match[0].removesuffix(value) + (MASK if quote else "masked")

    def mask_password(match: re.Match[str]) -> str:
        return match[0] if re.search(r"[{$%]", match[2]) else match[1] + MASK

    return URL_PASSWORD.sub(mask_password, _SETTING.sub(mask_setting, text))


def count_values(file: Path) -> int:
    """Roughly, for a text file. Each record takes at least one."""
    return len(re.findall(r"[,;\t\n]", file.read_text(encoding="utf-8").strip())) + 1


def defines_handlers(file: Path) -> bool:
    """Another script may have the same name, and must not be run."""
    with suppress(OSError, SyntaxError, ValueError):
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
        names = {it.name for it in nodes if isinstance(it, ast.FunctionDef)}
        names |= {it.asname or it.name for it in nodes if isinstance(it, ast.alias)}
        return not names.isdisjoint(HANDLER_NAMES)
    return False


def contents_line(folder: Path) -> str:
    sizes = {name: file.stat().st_size for name, file in files_under(folder).items()}
    names = [f"{name} ({size / 2**20:.0f} MB)" if size > 2**20 else name for name, size in sizes.items()]
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return f"The model holds {len(names)} file(s): {', '.join(names[:_NAMES_LISTED])}{more}."
