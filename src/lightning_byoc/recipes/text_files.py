"""Find and read labelled text however it was uploaded: tables, JSON Lines, or IMDB's own folders."""

import csv
import io
import re
import sys
import unicodedata
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from lightning_byoc.recipes.files import Split, open_unpacked, split_of, visible_files
from lightning_byoc.recipes.text_tables import json_rows, table_rows, totals_and_units, whole_characters
from lightning_byoc.sagemaker.log_lines import say

_READERS = {".csv": table_rows, ".tsv": table_rows, ".jsonl": json_rows, ".ndjson": json_rows}
# Names that tables often have, but so do a data set's notes.
_OTHERWISE = {".json": json_rows, ".txt": table_rows}
_SHEETS = (".xlsx", ".xls", ".ods", ".parquet")


class TextFiles:
    def __init__(self, folder: Path, text_column: str, label_column: str) -> None:
        self.folder, self._columns = folder, (text_column, label_column)
        found = [file for file in visible_files(folder) if file.parent.name.lower() != "unsup"]
        files = [file for file in found if self._holds_texts(file)]
        # Unpacking a file often leaves its archive beside it.
        present = set(files)
        self._files = [file for file in files if file.suffix != ".gz" or file.with_suffix("") not in present]
        self.by_split: dict[Split, list[Path]] = {}
        for file in self._files:
            self.by_split.setdefault(split_of(file.relative_to(folder)), []).append(file)

    def read(self, split: Split, known: dict[str, str]) -> list[tuple[str, str]]:
        """Texts and labels. `known` gains each new label, with the place where it first stands."""
        examples: list[tuple[str, str]] = []
        # Where each label first stands, and where the first and the last row of each table do.
        places: dict[str, str] = {}
        edges: dict[int, str] = {}
        for file in self.by_split.get(split, []):
            first = len(examples)
            for line, text, label in self._records(file, labelled=True):
                places.setdefault(label, f"{file}, line {line}")
                if len(examples) == first and not _is_review(file):
                    edges[first] = f"{file}, line {line}"
                examples.append((text, sys.intern(label)))
            if first in edges:
                edges[len(examples) - 1] = f"{file}, line {line}"
        for row in sorted(totals_and_units(examples, edges.keys(), known), reverse=True):
            text, label = examples.pop(row)
            say(f"Warning: {edges[row]} looks like totals or units, and is skipped: {(text, label)!r:.80}")
        for _, label in examples:
            known.setdefault(label, places[label])
        return examples

    def each(self) -> Iterator[tuple[str, int, str]]:
        """Every text of every split, with its file and its position there, one in memory at a time."""
        for file in self._files:
            source = file.relative_to(self.folder).as_posix()
            for index, (_, text, _) in enumerate(self._records(file, labelled=False)):
                yield source, index, text

    def _holds_texts(self, file: Path) -> bool:
        """Decided for each file alone, so that it is read or not on whichever host it lands."""
        if _suffix(file) in _READERS or _is_review(file):
            return True
        try:
            if _suffix(file) in _SHEETS:
                raise ValueError(f"{file} is no text file. Save it as CSV to use it.")
            return _suffix(file) in _OTHERWISE and any(self._records(file, labelled=False))
        except ValueError as error:
            say(f"Warning: a file is passed over. {error}")
            return False

    def _records(self, file: Path, labelled: bool) -> Iterator[tuple[int, str, str]]:
        try:
            if _is_review(file):
                yield 1, "".join(_lines(file)).strip(), file.parent.name.lower()
                return
            reader = (_READERS | _OTHERWISE)[_suffix(file)]
            for line, (text, *label) in reader(partial(_lines, file), self._columns[: 1 + labelled]):
                if not isinstance(text, str | int | float):
                    raise ValueError(f"line {line} has no text, but {text!r:.80}.")
                yield line, whole_characters(str(text).strip()), _label(label[0], line) if label else ""
        except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
            raise ValueError(f"{file} cannot be read: {error}") from error


def _lines(file: Path) -> Iterator[str]:
    # Bad bytes are let through this far, so that the message can name their line.
    with io.TextIOWrapper(open_unpacked(file), "utf-8-sig", errors="surrogateescape") as stream:
        for number, line in enumerate(stream, 1):
            if "\0" in line or not (line.isascii() or whole_characters(line) == line):
                raise ValueError(f"line {number} is not UTF-8 text. Save the file as UTF-8.")
            yield line


def _label(value: Any, line: int) -> str:
    if not isinstance(value, str | int | float) or value != value or not str(value).strip():
        raise ValueError(f"line {line} has no label: a number or a word.")
    label = unicodedata.normalize("NFKC", str(value)).strip()
    # The same class is 1, 1.0 or 1,0 and true or TRUE, depending on what saved the file.
    if whole := re.fullmatch(r"(-?\d+)[.,]0{1,2}", label):
        return whole[1]
    return label.lower() if label.lower() in ("true", "false") else label


def _suffix(file: Path) -> str:
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _is_review(file: Path) -> bool:
    return _suffix(file) == ".txt" and file.parent.name.lower() in ("pos", "neg")
