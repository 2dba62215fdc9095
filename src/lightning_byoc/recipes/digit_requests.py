"""The digits in a request to an endpoint."""

import io

import numpy as np
from numpy.typing import NDArray

from lightning_byoc.recipes.digit_files import SIDE, as_fractions, read_picture
from lightning_byoc.sagemaker.bodies import NPY, numeric_instances, read_array

_ONE_DIGIT = {(SIDE, SIDE), (SIDE * SIDE,), (SIDE, SIDE, 1)}


def decode_digits(body: bytes, content_type: str) -> NDArray[np.float32] | None:
    if content_type in ("image/png", "image/jpeg", "application/x-image"):
        return np.divide(read_picture(io.BytesIO(body)), 255, dtype=np.float32)
    if content_type == NPY:
        values = read_array(body)
        return as_fractions(values.reshape(1, -1) if values.shape in _ONE_DIGIT else values, "the array")
    if records := numeric_instances(body, content_type):
        digits = [_digit(record, number) for number, record in enumerate(records)]
        try:
            return as_fractions(np.concatenate(digits), "the request")
        except ValueError:
            # Only a bad request pays for finding the instance to name.
            for number, digit in enumerate(digits):
                as_fractions(digit, f"instance {number}")
            raise
    return None


def _digit(record: object, number: int) -> NDArray[np.float32]:
    try:
        return np.array(record, np.float32).reshape(1, SIDE * SIDE)
    except (ValueError, TypeError, OverflowError):
        raise ValueError(f"instance {number} is not {SIDE * SIDE} numbers, the pixels of a digit.") from None
