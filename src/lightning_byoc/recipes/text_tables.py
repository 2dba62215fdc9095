"""Texts and labels from the lines of a CSV, TSV or JSON Lines file. An error names its line."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from lightning_byoc.sagemaker.bodies import CSV, JSON_LINES, instances, json_line

_HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t|"
# With one column, a spreadsheet may leave any of those unquoted.
_NO_SEPARATOR = "\x1f"
_CELL_LIMIT = 10_000_000
_SUMMARY = re.compile(
    r"(|(grand |sub)?totals?\b.{0,20}|sum|count|average|mean|units?|str(ing)?|\(.{,20}\)|\[.{,20}\]|=.*):?",
    re.IGNORECASE,
)

# A line number, and that record's values in the columns that were asked for.
Row = tuple[int, list[Any]]
# Starts at the first line each time that it is called.
Lines = Callable[[], Iterator[str]]


def table_rows(open_lines: Lines, columns: Sequence[str]) -> Iterator[Row]:
    """The header is the first line that names the columns, and the separator is what it uses."""
    csv.field_size_limit(_CELL_LIMIT)
    found = _find_header(lines := open_lines(), columns)
    if not found:
        return
    header_line, separator, header = found
    places = _places(header, columns, header_line)
    # Scripts write TSV with no quoting, so a quote is then part of the text.
    body = itertools.islice(open_lines(), header_line, None)
    if separator == "\t" and all(line.count("\t") == len(header) - 1 for line in body if line.strip()):
        lines = map(_with_quoting, lines)
    reader, line = csv.reader(lines, delimiter=separator, strict=True), header_line + 1
    try:
        for cells in reader:
            # Joining files leaves headers in the middle.
            if any(map(str.strip, cells)) and list(map(_key, cells)) != header:
                if len(cells) <= max(places) or any(map(str.strip, cells[len(header) :])):
                    raise ValueError(
                        f"line {line} has {len(cells)} cell(s), and the header has {len(header)}. "
                        f"A text that holds {separator!r} needs quotes."
                    )
                yield line, [cells[place] for place in places]
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} starts a row with a stray or unclosed quote ({error}).") from None


def json_rows(open_lines: Lines, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in enumerate(open_lines(), 1):
        if line.strip():
            record = json_line(line, number)
            if not isinstance(record, dict):
                raise ValueError(f"line {number} is not a JSON object.")
            values = list(record.values())
            yield number, [values[place] for place in _places(list(map(_key, record)), columns, number)]


def totals_and_units(
    rows: Sequence[tuple[str, str]], edges: Collection[int], known: Collection[str]
) -> list[int]:
    """Of the first and last rows of tables, those that are no examples. A row is a text and its label."""
    usual = Counter(label for number, (_, label) in enumerate(rows) if number not in edges)
    # In a very small table, a label that stands once tells nothing.
    is_settled = usual.total() >= 3 * len(usual) > 3
    return [
        number
        for number in edges
        if (label := rows[number][1]) not in usual and label not in known
        if _SUMMARY.fullmatch(text := rows[number][0])
        or _SUMMARY.fullmatch(label)
        or (is_settled and len(text.split()) <= 2)
    ]


def requested_texts(body: bytes, content_type: str, column: str) -> list[str] | None:
    """A CSV body with a header is read as a file is. Otherwise a record is a text, or an object with one."""
    lines = partial(io.StringIO, body.decode("utf-8-sig") if content_type == CSV else "", newline=None)
    records: list[Any] | None
    try:
        has_header = _find_header(lines(), [column])
    except ValueError:
        has_header = None
    # In a later part of a file that was split by line, a text may be the column's name.
    if has_header and (
        len(has_header[2]) > 1 or not any(map(str.strip, itertools.islice(lines(), has_header[0] - 1)))
    ):
        records = [values for _, values in table_rows(lines, [column])]
    elif (records := instances(body, content_type)) is None:
        return None
    texts = []
    for number, record in enumerate(records):
        if isinstance(record, dict):
            record = next((value for name, value in record.items() if _key(name) == _key(column)), None)
        elif content_type == CSV:
            if len(record) > 1:
                raise ValueError(
                    f"row {number} has {len(record)} cells. Quote the text, or add a header. A batch "
                    f"transform sends the header only once, so give it {JSON_LINES}."
                )
            (record,) = record
        if not isinstance(record, str):
            raise ValueError(f"instance {number} is neither a text nor an object with one under '{column}'.")
        texts.append(whole_characters(record.strip()))
    if not texts:
        raise ValueError("it holds a header and no texts.")
    return texts


def whole_characters(text: str) -> str:
    """JSON can spell half an emoji, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()


def _find_header(lines: Iterator[str], columns: Sequence[str]) -> tuple[int, str, list[str]] | None:
    first = None
    for number, line in enumerate(itertools.islice(lines, _HEADER_WITHIN_LINES), 1):
        first = first or (line.strip() and f"Line {number} is {line.strip()[:80]!r}")
        for separator in _SEPARATORS:
            header = [_key(cell) for cell in next(csv.reader([line], delimiter=separator), [])]
            if set(map(_key, columns)) <= set(header) and (len(header) > 1 or separator == _SEPARATORS[-1]):
                return number, separator if len(header) > 1 else _NO_SEPARATOR, header
    if first or any(map(str.strip, lines)):
        wanted = " and ".join(map(repr, columns))
        raise ValueError(
            f"none of its first {_HEADER_WITHIN_LINES} lines is a header with {wanted}. "
            f"{first or 'They are empty'}. text-column and label-column choose other names."
        )
    return None


def _with_quoting(line: str) -> str:
    cells = line.rstrip("\n").split("\t")
    return "\t".join(
        cell if re.fullmatch(r'"[^"]*(""[^"]*)*"', cell) else '"' + cell.replace('"', '""') + '"'
        for cell in cells
    )


def _places(names: list[str], columns: Sequence[str], line: int) -> list[int]:
    for column in columns:
        if (count := names.count(_key(column))) != 1:
            raise ValueError(f"line {line} has {count or 'no'} columns named '{column}': {names[:20]}.")
    return [names.index(_key(column)) for column in columns]


def _key(name: str) -> str:
    return re.sub(r'^[\s\ufeff"]+|[\s"]+$', "", name[:1000]).casefold()
