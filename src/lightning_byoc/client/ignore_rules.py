"""What git ignores in a folder. Git is asked where there is a repository."""

import os
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

from pathspec import GitIgnoreSpec

from lightning_byoc.sagemaker.failure import JobError


class IgnoreRules:
    def __init__(self, folder: Path) -> None:
        self._top = next((it for it in (folder, *folder.parents) if (it / ".git").exists()), folder)
        self._gits_answer = cache(_ask_git)
        self._rules = cache(_read_rules)

    def ignores(self, path: Path) -> bool:
        if (ignored := self._gits_answer(path.parent)) is not None:
            return path.name in ignored
        # As in git, the nearest file that mentions the path decides.
        files = [(it, it / ".gitignore") for it in path.parents if it.is_relative_to(self._top)]
        for parent, file in (*files, (self._top, self._top / ".git/info/exclude")):
            name = path.relative_to(parent).as_posix() + "/" * path.is_dir()
            if (is_ignored := self._rules(file).check_file(name).include) is not None:
                return is_ignored
        return False


def _ask_git(folder: Path) -> set[str] | None:
    """The names that it ignores. Each folder is asked for itself, because it may be a submodule."""
    if not any((it / ".git").exists() for it in (folder.resolve(), *folder.resolve().parents)):
        return None
    # Without "./", a name that starts with a colon would be read as an option.
    names = b"".join(b"./" + os.fsencode(it.name) + b"\0" for it in folder.iterdir())
    with suppress(FileNotFoundError):  # git is not installed
        command = ["git", "check-ignore", "--stdin", "-z"]
        answer = subprocess.run(command, input=names, cwd=folder, capture_output=True)
        if answer.returncode in (0, 1):  # 1 means that it ignores none
            return {os.fsdecode(name).removeprefix("./") for name in answer.stdout.split(b"\0")}
    return None


def _read_rules(file: Path) -> GitIgnoreSpec:
    lines = file.read_text("utf-8-sig", errors="replace").splitlines() if file.is_file() else []
    try:
        return GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise JobError(f"{file} cannot be read: {error}") from error
