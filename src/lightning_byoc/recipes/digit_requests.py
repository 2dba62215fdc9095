"""The digits in a request to an endpoint."""

import io
import os
import re

import numpy as np
from numpy.typing import NDArray

from lightning_byoc.recipes.digit_files import SIDE, as_fractions, read_picture
from lightning_byoc.sagemaker.bodies import CSV, NPY, instances, numeric_table, read_array

_ONE_DIGIT = {(SIDE, SIDE), (SIDE * SIDE,), (SIDE, SIDE, 1)}


def decode_digits(body: bytes, content_type: str) -> NDArray[np.float32] | None:
    if content_type in ("image/png", "image/jpeg", "application/x-image"):
        return np.divide(read_picture(io.BytesIO(body)), 255, dtype=np.float32)
    if content_type == NPY:
        values = read_array(body)
        return as_fractions(values.reshape(1, -1) if values.shape in _ONE_DIGIT else values, "the array")
    records = _pixel_rows(body) if content_type == CSV else instances(body, content_type)
    if records:
        digits = [_digit(record, number) for number, record in enumerate(records)]
        try:
            return as_fractions(np.concatenate(digits), "the request")
        except ValueError:
            # Only a bad request pays for finding the instance to name.
            for number, digit in enumerate(digits):
                as_fractions(digit, f"instance {number}")
            raise
    return None


def _pixel_rows(body: bytes) -> list[list[str]]:
    """The numbers in a header's names, as in `pixel17` or `2x14`, give the order of the pixels."""
    header, rows = numeric_table(body)
    # pandas calls an index column "Unnamed: 0".
    numbers = [[] if "Unnamed" in name else [*map(int, re.findall(r"[0-9]{1,9}", name))] for name in header]
    columns = sorted((column for column, found in enumerate(numbers) if found), key=numbers.__getitem__)
    if not columns:
        return rows
    if not len(columns) == len({tuple(numbers[column]) for column in columns}) == SIDE * SIDE:
        raise ValueError(f"its header must number {SIDE * SIDE} pixels once each, as in pixel0 and pixel1.")
    if os.environ.get("SAGEMAKER_BATCH") == "true" and columns != [*range(len(header))]:
        raise ValueError("a batch transform sends the header only once, so give it only pixels, in order.")
    for number, row in enumerate(rows):
        if len(row) != len(header):
            raise ValueError(f"instance {number} has {len(row)} cells, and the header has {len(header)}.")
    return [[row[column] for column in columns] for row in rows]


def _digit(record: object, number: int) -> NDArray[np.float32]:
    try:
        return np.array(record, np.float32).reshape(1, SIDE * SIDE)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"instance {number} is not {SIDE * SIDE} numbers, the pixels of a digit.") from None
