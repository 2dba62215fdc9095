"""`byoc report`: one page that compares runs or trials."""

import re
import tarfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from lightning_byoc.report.page import BESIDE_OWN, REPORT, records_in, render
from lightning_byoc.report.record import RunRecord
from lightning_byoc.sagemaker.failure import JobError
from lightning_byoc.sagemaker.flags import command_parser

_LIMIT_MB = 50
_PLACES = (BESIDE_OWN, REPORT, f"output/data/{BESIDE_OWN}", f"output/data/{REPORT}", "output.tar.gz")


def main(arguments: Sequence[str]) -> int:
    parser = command_parser("report", "Compare runs or trials on one page.")
    places = "the folder of a run or a search, an output.tar.gz or a report.html"
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help=places)
    parser.add_argument("--output", type=Path, default="comparison.html", help="default: comparison.html")
    options = parser.parse_args(arguments)
    runs = [run for place in options.runs for run in _runs_at(place)]
    options.output.write_text(render(runs), encoding="utf-8")
    print(f"The report of {len(runs)} run(s) is {options.output}")
    return 0


def _runs_at(place: Path) -> list[RunRecord]:
    if place.is_file():
        return read_report(place)
    if file := _report_in(place):
        return [replace(run, name=place.resolve().name) for run in read_report(file)]
    inner = [it for it in place.glob("*") if _report_in(it)]
    if not inner:
        raise JobError(f"{place} holds no report. Give the folder of a run or a search, or an output.tar.gz.")
    # trial-10 comes after trial-9.
    inner.sort(key=lambda it: re.sub(r"\d+", lambda number: number[0].zfill(12), it.name))
    return [run for folder in inner for run in _runs_at(folder)]


def _report_in(folder: Path) -> Path | None:
    return next((folder / name for name in _PLACES if (folder / name).is_file()), None)


def read_report(file: Path) -> list[RunRecord]:
    try:
        return records_in(_page_in(file))
    except (ValueError, tarfile.TarError, EOFError, zlib.error) as error:
        raise JobError(f"{file} cannot be read: {str(error).splitlines()[0]}") from error


def _page_in(file: Path) -> bytes:
    if not tarfile.is_tarfile(file):
        with file.open("rb") as page:
            return page.read(_LIMIT_MB * 2**20)
    with tarfile.open(file) as archive:
        members = {member.name.removeprefix("./"): member for member in archive if member.isfile()}
        member = members.get(BESIDE_OWN) or members.get(REPORT)
        if not (content := member and archive.extractfile(member)):
            raise ValueError(f"it holds no {REPORT}.")
        return content.read(_LIMIT_MB * 2**20)
